//! Starts a daemon and three programs that each want 60% of the GPU, and has them answer in turn.

use super::screen::Screen;
use anyhow::{Context, Result, ensure};
use gpuckpt_control::daemon::Channel;
use gpuckpt_host::Guarded;
use std::{
    fs,
    io::{BufRead, BufReader, Write},
    process::{Child, Stdio},
    time::{Duration, Instant},
};

const NAMES: [&str; 3] = ["first", "second", "third"];
/// What a made-up program takes of the simulated card, whose memory is the host's.
const SIMULATED_NEIGHBOUR: u64 = 3 << 30;

/// It is killed when it is dropped.
struct Program(Child);

impl Program {
    fn next_line(&mut self) -> Result<String> {
        let said = BufReader::new(self.0.stdout.as_mut().context("no pipe")?).lines().next();
        Ok(said.context("a program has ended early")??)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

pub fn run(screen: &mut Screen) -> Result<String> {
    // The demo's own daemon moves only the demo's programs.
    let folder = tempfile::tempdir()?;
    screen.variables.push(("GPUCKPT_RUNTIME_DIR", folder.path().into()));
    if screen.is_simulated {
        let cards = folder.path().join("cards");
        fs::create_dir(&cards)?;
        fs::write(cards.join("0"), format!("{SIMULATED_NEIGHBOUR}\n"))?;
        screen.variables.push(("SIMCUDA_CARDS", cards));
    }
    screen.say("\n$ gpuckpt daemon --no-keeper &");
    let mut daemon = Guarded::spawn(&["daemon".into(), "--no-keeper".into()], |command| {
        command.envs(screen.variables.iter().cloned()).stderr(Stdio::null());
    })?;
    while Channel::dial(folder.path()).is_err() {
        ensure!(
            daemon.wait_for(Duration::from_millis(10)).is_none(),
            "the daemon cannot start; run it to see why"
        );
    }
    let mut programs = Vec::new();
    for name in NAMES {
        screen.say(&format!("$ GPUCKPT_SHARE=1 gpuckpt run -- {name} &"));
        let variables = [("GPUCKPT_SHARE", "1"), ("GPUCKPT_KEEPER", "0"), ("GPUCKPT_NAME", name)];
        let mut program = Program(screen.program(&["demo-server"]).envs(variables).spawn()?);
        screen.say(&format!("{name}: {}", program.next_line()?));
        programs.push(program);
    }
    screen.say("\nOnly one fits. Each gets a request:");
    for (name, program) in NAMES.iter().zip(&mut programs) {
        let start = Instant::now();
        writeln!(program.0.stdin.as_mut().context("no pipe")?)?;
        screen.say(&format!(
            "{name}: {} ({:.2} s)",
            program.next_line()?,
            start.elapsed().as_secs_f64()
        ));
    }
    screen.show(&["top", "--once"])?;
    Ok("Three programs have shared a GPU on which one fits, and every byte is right.".into())
}
