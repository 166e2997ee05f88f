//! Starts a CUDA program, suspends it, resumes it and checks its memory.

use super::screen::Screen;
use anyhow::{Context, Result, ensure};
use std::io::{BufRead, BufReader};

pub fn run(screen: &Screen) -> Result<String> {
    let mebibytes = if screen.is_simulated { "128" } else { "1024" };
    let mut program = screen.program(&["demo-program", mebibytes]).spawn()?;
    let mut said = BufReader::new(program.stdout.take().context("no pipe")?).lines();
    screen.say(&said.next().context("the program ended early")??);

    let pid = program.id().to_string();
    let suspend =
        if screen.can_checkpoint { &["suspend"][..] } else { &["suspend", "--keep-context"] };
    let commands = [suspend, &["status"], &["resume"]]
        .into_iter()
        .try_for_each(|words| screen.show(&[words, &[&pid]].concat()));
    if commands.is_err() {
        program.kill()?;
    }
    // Waiting closes its input, which makes it check its memory.
    let passed = program.wait()?.success();
    commands?;
    ensure!(passed, "the program's check failed");
    Ok(said.next().context("the program gave no verdict")??)
}
