//! ICMP messages about packets of our flows.

use lb_tests::{Family, Protocol};

use super::forwarding::open_direct;
use super::hook::Verdict;
use super::rig::{Hooks, Rig};
use super::{Case, cases};

pub const CASES: &[Case] = cases![
    an_error_about_a_request_reaches_the_client,
    an_error_about_a_reply_reaches_the_backend,
    errors_follow_a_direct_flow_both_ways,
    redirects_and_queries_are_never_translated,
    an_error_for_someone_other_than_the_quoted_sender_is_left_alone,
];

/// The least that an error must quote, which ends before TCP's checksum, and everything.
const QUOTES: [usize; 2] = [8, usize::MAX];

pub fn port_unreachable(family: Family) -> (u8, u8) {
    errors(family)[0]
}

/// Port and host unreachable, too big, time exceeded and parameter problem, as type and code.
pub fn errors(family: Family) -> [(u8, u8); 5] {
    match family {
        Family::V4 => [(3, 3), (3, 1), (3, 4), (11, 0), (12, 0)],
        Family::V6 => [(1, 4), (1, 3), (2, 0), (3, 0), (4, 0)],
    }
}

fn an_error_about_a_request_reaches_the_client(rig: &Rig, at: &Hooks, family: Family) {
    for protocol in Protocol::BOTH {
        let sent = rig.pod_calls(&rig.web, protocol, family);
        let arrived = sent.with_destination(rig.backend(family));
        at.pod_in.translates(&sent, &arrived);
        for error in errors(family) {
            for length in QUOTES {
                for reporter in [arrived.to.ip(), rig.node().address(family)] {
                    at.pod_out.translates(
                        &arrived.error(reporter, error, length),
                        &sent.error(sent.to.ip(), error, length),
                    );
                }
            }
        }
    }
}

fn an_error_about_a_reply_reaches_the_backend(rig: &Rig, at: &Hooks, family: Family) {
    for protocol in Protocol::BOTH {
        let sent = rig.pod_calls(&rig.web, protocol, family);
        let arrived = sent.with_destination(rig.backend(family));
        at.pod_in.translates(&sent, &arrived);
        at.pod_out.translates(&arrived.answer(), &sent.answer());
        for error in errors(family) {
            for length in QUOTES {
                let client = sent.from.ip();
                at.pod_in.translates(
                    &sent.answer().error(client, error, length),
                    &arrived.answer().error(client, error, length),
                );
            }
        }
    }
}

fn errors_follow_a_direct_flow_both_ways(rig: &Rig, at: &Hooks, family: Family) {
    let node = rig.node().address(family);
    for protocol in Protocol::BOTH {
        let sent = rig.outsider_calls(&rig.web, protocol, family);
        let arrived = open_direct(rig, &at.xdp, &sent, family);
        let as_quoted = sent.routed(rig.from_router);
        for error in errors(family) {
            let to_client = (
                arrived.error(arrived.to.ip(), error, 64),
                as_quoted.error(node, error, 64),
            );
            let to_backend = (
                sent.answer().error(sent.from.ip(), error, 64),
                arrived.answer().error(node, error, 64),
            );
            for (input, output) in [to_client, to_backend] {
                at.xdp.ignores(&input);
                at.uplink_in
                    .run(&input)
                    .expect(Verdict::Redirect, &output.routed(output.link));
            }
        }
    }
}

fn redirects_and_queries_are_never_translated(rig: &Rig, at: &Hooks, family: Family) {
    let redirect_and_echoes = match family {
        Family::V4 => [(5, 1), (8, 0), (0, 0)],
        Family::V6 => [(137, 0), (128, 0), (129, 0)],
    };
    let sent = rig.pod_calls(&rig.web, Protocol::Udp, family);
    let arrived = sent.with_destination(rig.backend(family));
    at.pod_in.translates(&sent, &arrived);
    for message in redirect_and_echoes {
        at.pod_out
            .ignores(&arrived.error(rig.node().address(family), message, 64));
        at.pod_in
            .ignores(&sent.answer().error(sent.from.ip(), message, 64));
    }
}

fn an_error_for_someone_other_than_the_quoted_sender_is_left_alone(
    rig: &Rig,
    at: &Hooks,
    family: Family,
) {
    let sent = rig.pod_calls(&rig.web, Protocol::Udp, family);
    let arrived = sent.with_destination(rig.backend(family));
    at.pod_in.translates(&sent, &arrived);
    let error = arrived.error(arrived.to.ip(), port_unreachable(family), 64);
    at.pod_out
        .ignores(&error.with_destination(rig.node().port(family, 0)));
}
