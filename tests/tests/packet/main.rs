//! Bytes in, bytes and verdict out: the shipped programs under `BPF_PROG_TEST_RUN`, over maps that
//! a real agent has filled.

mod suite;

fn main() -> std::process::ExitCode {
    lb_tests::harness::run([suite::group()])
}
