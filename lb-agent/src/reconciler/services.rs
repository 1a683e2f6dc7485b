//! Which Services the rest of the node may be in the way of.

use std::{net::IpAddr, ops::RangeInclusive};

use super::Reconciler;
use crate::{model::Name, surroundings::Services};

fn named(service: &Name) -> String {
    format!("Service {service}")
}

impl Services for Reconciler {
    fn with_node_port(&self, ports: &RangeInclusive<u16>) -> Option<String> {
        self.router.with_node_port(ports).map(named)
    }

    fn with_port(&self, ports: &RangeInclusive<u16>) -> Option<String> {
        let backends = (self.router.backends())
            .filter_map(|(backend, ..)| Some((backend, self.router.users_of(backend).first()?)));
        let mut all = self.router.owners().chain(backends);
        all.find(|(address, _)| ports.contains(&address.port))
            .map(|(_, service)| named(service))
    }

    fn with_frontend(&self, address: IpAddr) -> Option<String> {
        self.router.with_frontend(address).map(named)
    }

    fn with_ipv6(&self) -> Option<String> {
        let mut services = self.cluster.services();
        let found = services.find(|service| service.cluster_ips.iter().any(IpAddr::is_ipv6));
        found.map(|service| named(&service.name))
    }

    fn with_backend(&self, address: IpAddr) -> Option<String> {
        self.router.with_backend(address).map(named)
    }

    fn with_outside_clients(&self) -> Option<String> {
        let exposed = self.cluster.services().find(|service| {
            service.ports.iter().any(|port| port.node_port.is_some())
                || !(service.load_balancer_ips.is_empty() && service.external_ips.is_empty())
        });
        exposed.map(|service| named(&service.name))
    }

    fn with_health_check(&self, is_closed: &dyn Fn(u16) -> bool) -> Option<String> {
        let mut services = self.cluster.services();
        let checked =
            services.find(|service| service.health_check_node_port.is_some_and(is_closed));
        checked.map(|service| named(&service.name))
    }
}
