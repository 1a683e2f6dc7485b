//! Linux 6.1, the oldest kernel that Holdfast supports, in QEMU. Its verifier is stricter than
//! later ones, and it has no TCX.

mod clsact;
#[path = "../packet/suite/mod.rs"]
mod packet;

#[test]
fn linux_6_1() {
    lb_tests::Guest::linux("6.1").run("linux_6_1", || {
        packet::run();
        clsact::connections_outlive_the_agent();
    });
}
