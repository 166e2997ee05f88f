//! `gpuckpt demo`: runs small CUDA programs under the library, on the GPU or on the simulated driver.

mod cycle;
pub mod programs;
mod screen;
mod sharing;

use crate::Output;
use anyhow::Result;
use screen::Screen;
use serde_json::json;

/// Prints as it goes, to stderr if stdout is for JSON, and returns the programs' verdict.
pub fn run(share: bool, is_json: bool) -> Result<Output> {
    let mut screen = Screen::open(is_json)?;
    let verdict = if share { sharing::run(&mut screen) } else { cycle::run(&screen) }?;
    Ok(Output { text: format!("\n{verdict}"), json: json!({ "simulated": screen.is_simulated }) })
}
