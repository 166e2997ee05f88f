//! `gpuckpt demo`: starts a CUDA program, suspends it, resumes it and checks its memory.

use crate::{Output, installation};
use anyhow::{Context, Result, anyhow, ensure};
use gpuckpt_cuda::Driver;
use serde_json::json;
use std::{
    env,
    io::{self, BufRead, BufReader, Write},
    process::{Command, Stdio},
};

/// Prints as it goes, to stderr if stdout is for JSON, and returns the program's verdict.
pub fn run(is_json: bool) -> Result<Output> {
    let screen = || if is_json { Stdio::from(io::stderr()) } else { Stdio::inherit() };
    // A reader that has gone away must not leave the program suspended.
    let say = |text: &str| {
        let _ = if is_json {
            writeln!(io::stderr(), "{text}")
        } else {
            writeln!(io::stdout(), "{text}")
        };
    };
    let gpuckpt = env::current_exe()?;
    let driver = Driver::load().ok().filter(|driver| driver.cuInit(0).is_ok());
    let keep_context = driver.as_ref().is_some_and(|driver| !driver.can_checkpoint());
    let simulated = driver.is_none().then(installation::simulated_driver).transpose();
    let simulated = simulated.map_err(|why| anyhow!("there is no GPU, and {why}"))?;
    let command = || {
        let mut command = Command::new(&gpuckpt);
        command.envs(simulated.iter().map(|folder| ("LD_LIBRARY_PATH", folder)));
        command
    };
    let (mebibytes, place) = match simulated {
        None => ("1024", "Running on the GPU."),
        Some(_) => (
            "128",
            "No GPU found: running on the simulated driver. Its times say nothing about speed.",
        ),
    };
    say(place);
    let mut start = command();
    start.args(["run", "--"]).arg(&gpuckpt).args(["demo-program", mebibytes]);
    let mut program = start.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut said = BufReader::new(program.stdout.take().context("no pipe")?).lines();
    say(&said.next().context("the program ended early")??);

    let pid = program.id().to_string();
    let suspend = if keep_context { &["suspend", "--keep-context"][..] } else { &["suspend"] };
    let commands = [suspend, &["status"], &["resume"]].into_iter().try_for_each(|words| {
        say(&format!("\n$ gpuckpt {} {pid}", words.join(" ")));
        ensure!(
            command().args(words).arg(&pid).stdout(screen()).status()?.success(),
            "the command failed"
        );
        Ok(())
    });
    if commands.is_err() {
        program.kill()?;
    }
    // Waiting closes its input, which makes it check its memory.
    let passed = program.wait()?.success();
    commands?;
    ensure!(passed, "the program's check failed");
    let text = format!("\n{}", said.next().context("the program gave no verdict")??);
    Ok(Output { text, json: json!({ "simulated": simulated.is_some() }) })
}
