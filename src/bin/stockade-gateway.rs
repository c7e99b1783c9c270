/// The gateway keeps within its memory by this count.
#[global_allocator]
static HEAP: sys::heap::CountedHeap = sys::heap::CountedHeap;

fn main() -> std::process::ExitCode {
    gateway::main().into()
}
