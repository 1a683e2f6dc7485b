//! Bytes in, bytes and verdict out: the shipped programs under `BPF_PROG_TEST_RUN`, over maps that
//! a real agent has filled.

mod suite;

#[test]
fn packets() {
    suite::run();
}
