#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| slicefs::fuzzing::ids(data));
