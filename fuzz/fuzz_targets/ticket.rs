#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ucx_comm_fuzz::ticket(bytes));
