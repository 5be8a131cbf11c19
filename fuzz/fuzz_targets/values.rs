#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| _ = weftnet::internals::fuzz_values(input));
