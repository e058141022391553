//! The `headlet` command.

fn main() -> std::process::ExitCode {
    headlet::init();
    headlet::cli::main()
}
