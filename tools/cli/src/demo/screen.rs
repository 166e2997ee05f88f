//! The driver that a demo runs on, and where its story goes.

use crate::installation;
use anyhow::{Result, anyhow, ensure};
use gpuckpt_cuda::Driver;
use std::{
    env,
    io::{self, Write},
    path::PathBuf,
    process::{Command, Stdio},
};

pub struct Screen {
    pub gpuckpt: PathBuf,
    /// What each command gets beside the demo's own environment.
    pub variables: Vec<(&'static str, PathBuf)>,
    pub is_simulated: bool,
    pub can_checkpoint: bool,
    is_json: bool,
}

impl Screen {
    pub fn open(is_json: bool) -> Result<Self> {
        let driver = Driver::load().ok().filter(|driver| driver.cuInit(0).is_ok());
        let simulated = driver.is_none().then(installation::simulated_driver).transpose();
        let simulated = simulated.map_err(|why| anyhow!("there is no GPU, and {why}"))?;
        let screen = Self {
            gpuckpt: env::current_exe()?,
            is_simulated: simulated.is_some(),
            variables: simulated.into_iter().map(|folder| ("LD_LIBRARY_PATH", folder)).collect(),
            can_checkpoint: driver.is_none_or(|driver| driver.can_checkpoint()),
            is_json,
        };
        screen.say(if screen.is_simulated {
            "No GPU found: running on the simulated driver. Its times say nothing about speed."
        } else {
            "Running on the GPU."
        });
        Ok(screen)
    }

    /// A reader that has gone away must not leave a program suspended.
    pub fn say(&self, text: &str) {
        let _ = if self.is_json {
            writeln!(io::stderr(), "{text}")
        } else {
            writeln!(io::stdout(), "{text}")
        };
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.gpuckpt);
        command.envs(self.variables.iter().cloned());
        command
    }

    /// One of the demo's programs under the library, with pipes.
    pub fn program(&self, words: &[&str]) -> Command {
        let mut command = self.command();
        command.args(["run", "--"]).arg(&self.gpuckpt).args(words);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        command
    }

    /// Runs the command as a user would.
    pub fn show(&self, words: &[&str]) -> Result<()> {
        self.say(&format!("\n$ gpuckpt {}", words.join(" ")));
        let output = if self.is_json { Stdio::from(io::stderr()) } else { Stdio::inherit() };
        ensure!(
            self.command().args(words).stdout(output).status()?.success(),
            "the command failed"
        );
        Ok(())
    }
}
