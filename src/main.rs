//! The `devsession` command.

fn main() -> std::process::ExitCode {
    devsession::run::main()
}
