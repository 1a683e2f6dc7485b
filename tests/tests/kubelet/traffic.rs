//! Every kind of client of one node, calling the Services of `fixtures/workloads.yaml`.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use lb_tests::network::SERVICES;
use lb_tests::{Failure, Family, Host, Lab, Load, Node, Protocol, eventually};

use crate::cluster::PATIENCE;

const NODE_PORT: u16 = 32080;
const INTERVAL: Duration = Duration::from_millis(25);
/// With two backends, one of them goes unseen in this many calls once in a billion times.
const ROUNDS: usize = 30;

#[derive(Clone)]
pub struct Clients(Vec<Call>);

#[derive(Clone)]
struct Call {
    from: Host,
    to: SocketAddr,
}

impl Clients {
    /// The node itself, a client outside, and a new pod of the given name.
    pub fn of(lab: &Lab, node: &Node, pod: &str) -> Self {
        let pod = node.pod(pod);
        let call = |from: &Host, to| Call {
            from: from.clone(),
            to,
        };
        let dns = (SERVICES.host(53).v4, 53).into();
        let mut calls = vec![call(&pod, dns), call(node, dns)];
        for family in Family::BOTH {
            let web = (SERVICES.host(80).of(family), 80).into();
            let node_port = node.port(family, NODE_PORT);
            calls.extend([
                call(&pod, web),
                call(node, web),
                call(lab.outside(), node_port),
            ]);
        }
        Self(calls)
    }

    /// Waits until every call succeeds, time after time, and exactly these pods answer.
    #[track_caller]
    pub fn reach(&self, pods: &[String]) {
        let expected = BTreeSet::from_iter(pods.iter().cloned());
        eventually(&format!("{pods:?} answer"), PATIENCE, || {
            let calls = self.0.iter().cycle().take(ROUNDS * self.0.len());
            let seen = calls.map(Call::make).collect::<Result<BTreeSet<_>, _>>();
            if seen.as_ref() == Ok(&expected) {
                Ok(())
            } else {
                Err(seen)
            }
        });
    }

    /// Does `work` under traffic, none of which may fail.
    #[track_caller]
    pub fn notice_nothing(&self, work: impl FnOnce()) {
        let calls = self.0.clone();
        let load = Load::start(INTERVAL, move |number| calls[number % calls.len()].make());
        work();
        let (before, more) = (load.timeline().attempts().len(), 5 * self.0.len());
        eventually("every client has called again", PATIENCE, || {
            load.timeline().attempts().len() >= before + more
        });
        let timeline = load.stop();
        let (failures, all) = (timeline.failures(), timeline.attempts().len());
        assert!(
            failures.is_empty(),
            "of {all} calls, these failed: {failures:#?}"
        );
    }
}

impl Call {
    /// The name of the pod that answered.
    fn make(&self) -> Result<String, Failure> {
        let answer = if self.to.port() == 53 {
            self.from.dial(Protocol::Udp, self.to).resolve()
        } else {
            let response = self.from.get(self.to, "/hostname");
            response.map(|response| response.body.trim().to_owned())
        };
        answer.map_err(|failure| {
            Failure::Other(format!("{} to {}: {failure:?}", self.from.name(), self.to))
        })
    }
}
