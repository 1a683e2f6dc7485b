//! The real firewalld, with the pods' network in its zone `trusted`.

use std::fs;
use std::path::Path;

use lb_tests::network::PODS;
use lb_tests::{Family, Protocol, SETTLE, eventually, write_file};

use crate::stage::{Scene, Stage, scenes};

pub const SCENES: &[Scene] = scenes![firewalld];

const BUS: &str = r#"<busconfig>
  <type>system</type>
  <listen>unix:path=/run/dbus/system_bus_socket</listen>
  <policy context="default">
    <allow user="root"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>
  </policy>
</busconfig>"#;

fn firewalld(stage: &Stage) {
    let (node, [v4, v6]) = (stage.here(), PODS.both());
    let zone =
        format!(r#"<zone target="ACCEPT"><source address="{v4}"/><source address="{v6}"/></zone>"#);
    for folder in [
        "/run/dbus",
        "/etc/firewalld/zones",
        "/etc/firewalld/policies",
    ] {
        fs::create_dir_all(folder).unwrap();
    }
    fs::write("/etc/firewalld/zones/trusted.xml", zone).unwrap();
    let config = format!("--config-file={}", write_file("bus.conf", BUS).display());
    node.spawn(Path::new("dbus-daemon"), vec![config]);
    eventually("the bus is up", SETTLE, || {
        Path::new("/run/dbus/system_bus_socket").exists()
    });
    let daemon = node.spawn(
        Path::new("firewalld"),
        vec!["--nofork".into(), "--nopid".into()],
    );
    let wait_for_rule = |text| {
        eventually("firewalld has made its rules", SETTLE, || {
            daemon.assert_alive();
            node.run("nft list ruleset").contains(text)
        });
    };
    wait_for_rule("filter_FWD_trusted");

    for service in [&stage.near, &stage.far] {
        stage.expect_from(&stage.client, service);
        stage.expect_from(node, service);
    }
    stage.expect_from_outside(&stage.far);
    // Under kube-proxy its rule `ct status dnat accept` lets this through.
    let node_port = node.port(Family::V4, stage.near.node_port(80));
    assert!(stage.lab.outside().ask(Protocol::Tcp, node_port).is_err());
    stage.expect_problem(&["table firewalld", "matches DNAT"]);

    node.run(
        "firewall-cmd --permanent --new-policy=pods &&
         firewall-cmd --permanent --policy=pods --add-ingress-zone=ANY &&
         firewall-cmd --permanent --policy=pods --add-egress-zone=trusted &&
         firewall-cmd --permanent --policy=pods --set-target=ACCEPT &&
         firewall-cmd --reload",
    );
    stage.expect_service();
}
