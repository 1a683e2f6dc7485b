//! Health-check node ports, by which load balancers find the nodes that have a Service's endpoints.

use std::{
    collections::BTreeMap,
    future::ready,
    net::{IpAddr, SocketAddr},
};

use tokio::{sync::watch, task::AbortHandle};

use super::{
    health::Readiness,
    http::{self, Response},
};
use crate::{model::Name, routing::HealthCheck};

pub struct HealthCheckPorts {
    readiness: watch::Receiver<Readiness>,
    addresses: Vec<IpAddr>,
    services: BTreeMap<Name, Port>,
}

struct Port {
    check: watch::Sender<HealthCheck>,
    listeners: BTreeMap<SocketAddr, Listener>,
}

struct Listener(AbortHandle);

impl Drop for Listener {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl HealthCheckPorts {
    pub fn new(readiness: watch::Receiver<Readiness>) -> Self {
        Self {
            readiness,
            addresses: Vec::new(),
            services: BTreeMap::new(),
        }
    }

    pub fn set(&mut self, service: &Name, check: Option<HealthCheck>) {
        let Some(check) = check else {
            self.services.remove(service);
            return;
        };
        let port = self
            .services
            .entry(service.clone())
            .or_insert_with(|| Port {
                check: watch::Sender::new(check.clone()),
                listeners: BTreeMap::new(),
            });
        port.check.send_replace(check);
        port.listen(service, &self.addresses, &self.readiness);
    }

    /// An unspecified address stands for all of its family.
    pub fn set_addresses(&mut self, addresses: &[IpAddr]) {
        if self.addresses != addresses {
            self.addresses = addresses.to_vec();
            self.services
                .iter_mut()
                .for_each(|(service, port)| port.listen(service, addresses, &self.readiness));
        }
    }
}

impl Port {
    fn listen(
        &mut self,
        service: &Name,
        addresses: &[IpAddr],
        readiness: &watch::Receiver<Readiness>,
    ) {
        let check = self.check.borrow().clone();
        let is_covered = |address: &IpAddr| {
            let covers = |own: &IpAddr| own.is_unspecified() && own.is_ipv6() == address.is_ipv6();
            addresses.contains(address) || addresses.iter().any(covers)
        };
        let balancers = check.load_balancer_ips.iter();
        let wanted = (addresses.iter())
            .chain(balancers.filter(|address| !is_covered(address)))
            .filter(|address| endpoints(&check, **address).is_some())
            .map(|&address| SocketAddr::new(address, check.port));
        let mut old = std::mem::take(&mut self.listeners);
        for address in wanted {
            let listener = old.remove(&address).unwrap_or_else(|| {
                let (name, check, readiness) =
                    (service.clone(), self.check.subscribe(), readiness.clone());
                let answer = move |_: &str| {
                    let endpoints = endpoints(&check.borrow(), address.ip()).unwrap_or(0);
                    ready(answer(
                        &name,
                        endpoints,
                        readiness.borrow().not_ready.is_none(),
                    ))
                };
                Listener(
                    tokio::spawn(http::serve(
                        format!("the health check of {service}"),
                        address,
                        http::Binding::Exact,
                        answer,
                    ))
                    .abort_handle(),
                )
            });
            self.listeners.insert(address, listener);
        }
    }
}

fn endpoints(check: &HealthCheck, address: IpAddr) -> Option<usize> {
    check.local_endpoints[usize::from(address.is_ipv6())]
}

/// Laid out like kube-proxy's, since some load balancers match on the text.
fn answer(service: &Name, endpoints: usize, is_proxy_healthy: bool) -> Response {
    let (namespace, name) = service.parts();
    let [namespace, name] = [namespace, name].map(serde_json::Value::from);
    let body = format!(
        "{{\n\t\"service\": {{\n\t\t\"namespace\": {namespace},\n\t\t\"name\": {name}\n\t}},\n\t\"localEndpoints\": {endpoints},\n\t\"serviceProxyHealthy\": {is_proxy_healthy}\n}}"
    );
    let mut response = http::response(
        http::health_status(endpoints > 0 && is_proxy_healthy),
        http::JSON,
        body,
    );
    response
        .headers_mut()
        .insert("x-load-balancing-endpoint-weight", endpoints.into());
    response
}
