//! Constant traffic while endpoints change.

use std::time::Duration;

use lb_tests::Protocol::{Tcp, Udp};
use lb_tests::{Family, Host, Lab, Load, Protocol, Xdp};

use crate::call::{Target, cluster_ip, node_port};
use crate::world::World;

lb_tests::tests![no_request_fails_or_reaches_another_services_backend];

const CHANGES: usize = 300;
const INTERVAL: Duration = Duration::from_millis(10);

/// Every backend stays alive and neither Service is ever empty, so no failure has an excuse.
fn no_request_fails_or_reaches_another_services_backend() {
    let mut random = fastrand::Rng::with_seed(crate::seed());
    let w = World::start(Lab::builder().xdp(Xdp::Native).offload(false));
    let pools = [
        [&w.local, &w.remote, &w.far],
        [&w.local2, &w.remote2, &w.client],
    ];
    let services = pools.map(|pool| {
        let service = w.service("churning").with_node_ports();
        w.publish(&service, pool);
        (service, pool)
    });

    let mut loads = Vec::new();
    for (service, pool) in &services {
        let (inside, outside) = (cluster_ip(service), node_port(w.here(), service));
        loads.push((load(&w.client, inside, &[Tcp, Udp]), pool));
        loads.push((load(w.outside(), outside, &[Tcp, Udp]), pool));
        // The node's UDP sockets are destroyed when their backend goes, by design.
        loads.push((load(w.here(), inside, &[Tcp]), pool));
    }

    for _ in 0..CHANGES {
        let (service, pool) = &services[random.usize(..services.len())];
        let mut pool = *pool;
        random.shuffle(&mut pool);
        w.lab
            .apply(&service.slices(pool.into_iter().take(random.usize(1..=pool.len()))));
    }
    w.settle();

    for (load, pool) in loads {
        let timeline = load.stop();
        assert!(timeline.failures().is_empty(), "{:?}", timeline.failures());
        assert_eq!(
            timeline.servers(),
            pool.iter().map(|pod| pod.name()).collect()
        );
    }
}

fn load(client: &Host, target: Target, protocols: &'static [Protocol]) -> Load {
    let client = client.clone();
    Load::start(INTERVAL, move |number| {
        let (family, protocol) = (
            Family::BOTH[number % 2],
            protocols[number / 2 % protocols.len()],
        );
        Ok(client.ask(protocol, target.of(family))?.server)
    })
}
