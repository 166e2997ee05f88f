//! Turns `entry_points.txt` into exports, and sets how the library is linked.

use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=entry_points.txt");
    let names = fs::read_to_string("entry_points.txt")?;
    let list: String =
        names.lines().enumerate().map(|(slot, name)| format!("{slot} {name}\n")).collect();
    fs::write(
        Path::new(&env::var("OUT_DIR")?).join("exports.rs"),
        format!("exports! {{\n{list}}}\n"),
    )?;

    for flag in [
        // The address of one of our exports is ours, whoever else defines the name.
        "-Bsymbolic",
        // Threads and handlers point into the library for good.
        "-znodelete",
        "-soname,libgpuckpt.so",
    ] {
        println!("cargo::rustc-cdylib-link-arg=-Wl,{flag}");
    }
    Ok(())
}
