//! Starts a CUDA program under `gpuckpt run`, suspends it, resumes it and checks its memory.
//!
//! Usage: `gpuckpt-demo SIMULATED_DRIVER_FOLDER`. The `gpuckpt` command must lie beside it.

mod program;

use anyhow::{Context, Result, ensure};
use gpuckpt_cuda::Driver;
use std::{
    env,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

fn main() -> Result<()> {
    match env::args().collect::<Vec<_>>().as_slice() {
        [_, flag, mebibytes] if flag == "--program" => program::run(mebibytes.parse()?),
        [_, simulated_driver] => demo(simulated_driver),
        _ => anyhow::bail!("run `make demo`"),
    }
}

fn demo(simulated_driver: &str) -> Result<()> {
    let this = env::current_exe()?;
    let gpuckpt = this.with_file_name("gpuckpt");
    let has_gpu = Driver::load().is_ok_and(|driver| driver.cuInit(0).is_ok());
    let keep_context = has_gpu && !Driver::load()?.can_checkpoint();

    let command = || {
        let mut command = Command::new(&gpuckpt);
        command.envs((!has_gpu).then_some(("LD_LIBRARY_PATH", simulated_driver)));
        command
    };
    let mut start = command();
    start.args(["run", "--"]).arg(this).args(["--program", if has_gpu { "1024" } else { "128" }]);
    if has_gpu {
        println!("Running on the GPU.");
    } else {
        println!(
            "No GPU found: running on the simulated driver. Its times say nothing about speed."
        );
    }
    let mut program = start.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut said = BufReader::new(program.stdout.take().context("no pipe")?).lines();
    println!("{}", said.next().context("the program ended early")??);

    let pid = program.id().to_string();
    let suspend = if keep_context { &["suspend", "--keep-context"][..] } else { &["suspend"] };
    let commands = [suspend, &["status"], &["resume"]].into_iter().try_for_each(|words| {
        println!("\n$ gpuckpt {} {pid}", words.join(" "));
        ensure!(command().args(words).arg(&pid).status()?.success(), "the command failed");
        Ok(())
    });
    if commands.is_err() {
        program.kill()?;
    }
    // Waiting closes its input, which makes it check its memory.
    let passed = program.wait()?.success();
    commands?;
    ensure!(passed, "the program's check failed");
    println!("\n{}", said.next().context("the program gave no verdict")??);
    Ok(())
}
