/// The gateway keeps within its memory by this count.
#[global_allocator]
static HEAP: stockade::CountedHeap = stockade::CountedHeap;

fn main() -> std::process::ExitCode {
    stockade::gateway_main().into()
}
