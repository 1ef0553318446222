//! The `shmdump` command.

fn main() -> std::process::ExitCode {
    shmdump::run(std::env::args_os()).into()
}
