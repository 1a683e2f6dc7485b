//! From kube-proxy's settings to the chart's values, and to what no value can keep. No I/O.

use std::net::SocketAddr;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::kube_proxy::KubeProxy;
use crate::{problem::Problem, source::printable};

pub struct Migration {
    /// The chart's values that keep today's behaviour.
    pub values: Value,
    /// What changes all the same.
    pub changes: Vec<Problem>,
}

impl Migration {
    /// `None` if kube-proxy did not tell its settings.
    pub fn from(proxy: &KubeProxy) -> Option<Self> {
        proxy.config.as_object()?;
        let masquerade = format!("{}.masqueradeAll", proxy.mode.replace("ipvs", "iptables"));
        let mut migration = Self {
            values: json!({
                "clusterCIDRs": networks(proxy.setting(&["detectLocal.clusterCIDRs", "clusterCIDR"])),
                "nodePortAddresses": node_port_addresses(proxy),
                "masqueradeAll": proxy.setting(&["linux.masqueradeAll", &masquerade]) == true,
                "conntrack": conntrack(proxy),
            }),
            changes: changes(proxy),
        };
        for server in ["healthz", "metrics"] {
            migration.add_server(server, proxy.setting(&[&format!("{server}BindAddress")]));
        }
        Some(migration)
    }

    fn add_server(&mut self, name: &str, address: &Value) {
        let Some(address) = address
            .as_str()
            .and_then(|text| text.parse::<SocketAddr>().ok())
        else {
            return;
        };
        let mut ip = address.ip();
        if !(ip.is_loopback() || ip.is_unspecified()) {
            self.changes.push(Problem::new(
                format!("the {name} port is on {ip} alone, and one value must do for all nodes"),
                format!("close it on other addresses with the firewall, or set {name}.bindAddress to 127.0.0.1"),
            ));
            ip = [0; 4].into();
        }
        self.values[name] = json!({ "bindAddress": ip, "port": address.port() });
    }
}

/// From a list, or from one text with commas.
fn networks(setting: &Value) -> Vec<IpNet> {
    let texts = setting
        .as_array()
        .map_or(std::slice::from_ref(setting), Vec::as_slice);
    let parts = texts
        .iter()
        .filter_map(Value::as_str)
        .flat_map(|text| text.split(','));
    parts.filter_map(|part| part.trim().parse().ok()).collect()
}

fn node_port_addresses(proxy: &KubeProxy) -> Value {
    let setting = proxy.setting(&["nodePortAddresses"]);
    let networks = networks(setting);
    // kube-proxy tells `primary` as this node's own addresses, which would not do for the others.
    if (networks.iter()).any(|network| network.prefix_len() < network.max_prefix_len()) {
        json!(networks)
    } else if !setting[0].is_null() || proxy.mode == "nftables" {
        json!(["primary"])
    } else {
        json!(["0.0.0.0/0", "::/0"])
    }
}

fn conntrack_setting<'a>(proxy: &'a KubeProxy, name: &str) -> &'a Value {
    proxy.setting(&[
        &format!("linux.conntrack.{name}"),
        &format!("conntrack.{name}"),
    ])
}

fn conntrack(proxy: &KubeProxy) -> Value {
    let names = [
        "maxPerCore",
        "min",
        "tcpEstablishedTimeout",
        "tcpCloseWaitTimeout",
    ];
    let setting = |name| {
        let value = conntrack_setting(proxy, name);
        let is_time = value
            .as_str()
            .is_some_and(|text| humantime::parse_duration(text).is_ok());
        (is_time || value.is_u64()).then(|| (name, value.clone()))
    };
    names.into_iter().filter_map(setting).collect()
}

fn changes(proxy: &KubeProxy) -> Vec<Problem> {
    let text = |path| printable(proxy.setting(&[path]).as_str().unwrap_or_default());
    let (scheduler, detection) = (text("ipvs.scheduler"), text("detectLocalMode"));
    let has_other_conntrack_settings = ["tcpBeLiberal", "udpTimeout", "udpStreamTimeout"]
        .map(|name| conntrack_setting(proxy, name))
        .iter()
        .any(|value| **value == true || value.as_str().is_some_and(|time| time != "0s"));
    let is_ipvs = proxy.mode == "ipvs";
    let changes = [
        (
            has_other_conntrack_settings,
            "conntrack's UDP time-outs and tcp_be_liberal will be the kernel's after a reboot"
                .to_owned(),
            "set them in /etc/sysctl.d",
        ),
        (
            is_ipvs,
            "ClusterIPs will no longer be addresses of the node, so they will not answer ping"
                .to_owned(),
            "check Services by their ports",
        ),
        (
            is_ipvs && !matches!(&*scheduler, "" | "rr"),
            format!("backends will be chosen at random, and not by the IPVS scheduler {scheduler}"),
            "set sessionAffinity: ClientIP on the Services whose clients must stay with one backend",
        ),
        (
            !matches!(&*detection, "" | "ClusterCIDR"),
            format!(
                "pods will be told by clusterCIDRs or by their interface, and not by {detection}"
            ),
            "set clusterCIDRs if the pods have networks of their own",
        ),
        (
            proxy.setting(&["iptables.localhostNodePorts"]) == false && proxy.mode == "iptables",
            "the node's own processes will reach NodePorts on 127.0.0.1".to_owned(),
            "set nodePortAddresses to CIDRs that leave that address out",
        ),
    ];
    let found = changes.into_iter().filter(|(applies, ..)| *applies);
    found
        .map(|(_, change, cure)| Problem::new(change, cure))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_settings_of_an_older_kube_proxy_are_found_too() {
        let config = json!({
            "ClusterCIDR": "10.244.0.0/16,fd00:244::/32",
            "IPTables": { "MasqueradeAll": true },
            "IPVS": { "Scheduler": "sh\u{1b}" },
            "Conntrack": { "MaxPerCore": 0, "Min": null, "TCPCloseWaitTimeout": "1h0m0s", "UDPTimeout": "1m0s" },
            "MetricsBindAddress": "192.0.2.1:9000",
        });
        let migration = Migration::from(&KubeProxy {
            mode: "ipvs",
            config,
        })
        .unwrap();
        let expected = json!({
            "clusterCIDRs": ["10.244.0.0/16", "fd00:244::/32"],
            "nodePortAddresses": ["0.0.0.0/0", "::/0"],
            "masqueradeAll": true,
            "conntrack": { "maxPerCore": 0, "tcpCloseWaitTimeout": "1h0m0s" },
            "metrics": { "bindAddress": "0.0.0.0", "port": 9000 },
        });
        assert_eq!(migration.values, expected);
        let [udp, _, scheduler, metrics] = &migration.changes[..] else {
            panic!("{:?}", migration.changes)
        };
        assert!(
            scheduler.finding.contains("scheduler sh") && !scheduler.finding.contains('\u{1b}')
        );
        assert!(udp.finding.contains("UDP time-outs"));
        assert!(metrics.finding.contains("192.0.2.1"));
    }
}
