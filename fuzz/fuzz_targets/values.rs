#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    weftnet::internals::fuzz_values(input);
});
