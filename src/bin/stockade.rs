#![no_main]

sys::entry!(cli::main);
