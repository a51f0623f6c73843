//! The library's work, as a program.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().collect();
    let [_, task, address] = &arguments[..] else { panic!("usage: consumer host|gpu ADDRESS") };
    plugin::run(task, address).into()
}
