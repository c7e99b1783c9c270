fn main() -> std::process::ExitCode {
    stockade::gateway_main().into()
}
