fn main() -> std::process::ExitCode {
    pull::main().into()
}
