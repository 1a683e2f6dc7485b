//! Connections that the kernel starts over at another backend.

use std::thread;
use std::time::Duration;

use lb_tests::{Family, Protocol};

use super::hook::Verdict;
use super::icmp::port_unreachable;
use super::rig::{Hooks, Rig};
use super::wire::{ACK, Packet, RST};
use super::{Case, cases};

pub const CASES: &[Case] = cases![
    a_retransmitted_syn_goes_to_another_backend,
    a_refusal_is_hidden_until_every_backend_has_refused,
    a_syn_with_data_or_without_health_is_never_retried,
    xdp_leaves_a_retransmitted_syn_to_tc,
];

/// A SYN that comes again much sooner is taken for a duplicate.
pub fn wait_for_retransmission() {
    thread::sleep(Duration::from_millis(130));
}

/// Returns the SYN as its backend receives it.
#[track_caller]
pub fn send(at: &Hooks, syn: &Packet) -> Packet {
    let left = at.pod_in.run(syn);
    let (source, backend) = left.addresses();
    let arrived = syn
        .with_source((syn.from.ip(), source.port()).into())
        .with_destination(backend);
    left.expect(Verdict::Pass, &arrived);
    assert_ne!(backend, syn.to);
    arrived
}

fn reset(syn: &Packet) -> Packet {
    syn.answer().with_flags(RST | ACK)
}

fn a_retransmitted_syn_goes_to_another_backend(rig: &Rig, at: &Hooks, family: Family) {
    let syn = rig.pod_calls(&rig.pair, Protocol::Tcp, family);
    let first = send(at, &syn);
    wait_for_retransmission();
    let second = send(at, &syn);
    assert_ne!(second.to, first.to);
    assert_ne!(second.from, first.from);

    // A late SYN-ACK must not pass for the Service's.
    at.pod_out.ignores(&first.answer());
    at.pod_out.translates(&second.answer(), &syn.answer());
    wait_for_retransmission();
    at.pod_in.translates(&syn, &second);
}

fn a_refusal_is_hidden_until_every_backend_has_refused(rig: &Rig, at: &Hooks, family: Family) {
    let syn = rig.pod_calls(&rig.pair, Protocol::Tcp, family);
    let first = send(at, &syn);
    at.pod_out.drops(&reset(&first));
    at.pod_out
        .drops(&first.error(first.to.ip(), port_unreachable(family), 8));

    wait_for_retransmission();
    let second = send(at, &syn);
    assert_ne!(second.to, first.to);
    at.pod_out.translates(&reset(&second), &reset(&syn));
}

fn a_syn_with_data_or_without_health_is_never_retried(rig: &Rig, at: &Hooks, family: Family) {
    let with_data = rig
        .pod_calls(&rig.pair, Protocol::Tcp, family)
        .edit(|packet| packet.payload = b"early".to_vec());
    for syn in [with_data, rig.pod_calls(&rig.web, Protocol::Tcp, family)] {
        let first = send(at, &syn);
        wait_for_retransmission();
        at.pod_in.translates(&syn, &first);
        at.pod_out.translates(&reset(&first), &reset(&syn));
    }
}

fn xdp_leaves_a_retransmitted_syn_to_tc(rig: &Rig, at: &Hooks, family: Family) {
    let syn = rig.outsider_calls(&rig.pair, Protocol::Tcp, family);
    let first = at.xdp.run(&syn);
    assert_eq!(first.verdict, Verdict::Bounce);
    wait_for_retransmission();
    at.xdp.ignores(&syn);
    let second = at.uplink_in.run(&syn);
    assert_eq!(second.verdict, Verdict::Redirect);
    assert_ne!(second.addresses().1, first.addresses().1);
}
