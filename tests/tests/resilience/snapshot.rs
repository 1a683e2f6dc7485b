//! Starting with no apiserver, and with a snapshot or a disk that is no good.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use lb_tests::{Family, Protocol, SETTLE, eventually};
use nix::mount::{MsFlags, mount};
use serde_json::{Value, json};

use crate::world::{PORT, TARGET, World, from_files, with_apiserver};

/// With these, an eviction can only have been remembered.
const NEVER_EVICT: [&str; 1] = ["--probe-fall=100"];

fn snapshot(w: &World) -> PathBuf {
    w.here().agent().state_dir().join("snapshot")
}

/// Ends with `far-2` evicted and the apiserver dead.
fn after_a_death_and_an_outage() -> World {
    let w = World::without_agent(with_apiserver());
    w.lab
        .apply(&w.web.clone().without_port(Protocol::Udp, PORT));
    w.start_agent(&[]);
    eventually("every backend has answered", SETTLE, || {
        w.here()
            .agent()
            .backends()
            .iter()
            .all(|backend| backend.state == "healthy")
    });
    w.lab.apiserver(0).kill();
    w.servers[2].stop();
    w.wait_for_backends(&w.web, &w.backends[..2]);
    w
}

#[test]
fn a_restart_without_the_apiserver_keeps_evictions_and_finds_new_deaths() {
    let w = after_a_death_and_an_outage();
    let traffic = w.traffic();
    w.restart_agent(&NEVER_EVICT);
    assert_eq!(w.has_backends(&w.web, &w.backends[..2]), Ok(()));
    w.restart_agent(&[]);
    traffic.finish();

    w.servers[1].stop();
    w.wait_for_backends(&w.web, &w.backends[..1]);
    w.backends[2].serve(TARGET);
    w.wait_for_backends(&w.web, &[w.backends[0].clone(), w.backends[2].clone()]);
}

/// Does `work`, and then leaves things as a crash does that comes before the next save.
fn crash_unsaved(w: &World, work: impl FnOnce()) {
    w.restart_agent(&[]);
    let saved = fs::read(snapshot(w)).unwrap();
    work();
    w.here().proxy().kill();
    fs::write(snapshot(w), saved).unwrap();
}

#[test]
fn a_crash_keeps_verdicts_that_were_not_saved_yet() {
    let w = after_a_death_and_an_outage();
    let survivors = [w.backends[0].clone(), w.backends[2].clone()];
    crash_unsaved(&w, || {
        w.servers[1].stop();
        w.backends[2].serve(TARGET);
        w.wait_for_backends(&w.web, &survivors);
    });
    w.start_agent(&[NEVER_EVICT[0], "--probe-rise=100"]);
    assert_eq!(w.has_backends(&w.web, &survivors), Ok(()));

    w.restart_agent(&[]);
    w.backends[1].serve(TARGET);
    w.wait_for_backends(&w.web, &w.backends);
}

#[test]
fn a_crash_during_churn_keeps_the_health_check_port_the_nodes_and_the_health_switch() {
    let w = World::without_agent(with_apiserver());
    let local = w
        .lab
        .service("local")
        .tcp_and_udp(PORT, TARGET)
        .load_balancer(w.here().virtual_ips());
    let local = local.spec(json!({ "externalTrafficPolicy": "Local" }));
    w.lab.apply(&local);
    w.lab.apply(&local.slices(&w.backends));
    w.lab.delete(&w.web);
    w.start_agent(&[]);
    eventually("the other node is known", SETTLE, || {
        fs::read_to_string(snapshot(&w)).is_ok_and(|text| text.contains(r#""name":"master""#))
    });
    crash_unsaved(&w, || {
        w.lab.apply(&local.slices(&w.backends[..2]));
        w.wait_for_backends(&local, &w.backends[..2]);
    });
    w.lab.apiserver(0).kill();

    w.start_agent(&[]);
    assert_eq!(w.has_backends(&local, &w.backends[..2]), Ok(()));
    let port = w.here().port(Family::V4, local.health_check_port());
    let check = eventually("the health-check port answers", SETTLE, || {
        w.lab.outside().get(port, "/healthz")
    });
    assert!(
        check.status == 200 && check.body.contains(r#""localEndpoints": 1"#),
        "{check:?}"
    );
    w.here().agent().wait_for_nodes(1);
    w.lab.node(0).cut();
    // Only probes of its node can evict a plain UDP backend.
    w.wait_for_log(&["the node master has gone silent"]);
    w.wait_for_backends(&local, &w.backends[..1]);

    w.here().agent().try_run(&["health", "off"]).unwrap();
    eventually("the switch is saved", SETTLE, || {
        fs::read_to_string(snapshot(&w))
            .unwrap()
            .contains(r#""health_mode":"off""#)
    });
    w.here().proxy().kill();
    w.start_agent(&[]);
    assert_eq!(
        w.here().agent().json::<Value>("status")["healthMode"],
        "off"
    );
    let backends = w
        .here()
        .agent()
        .programmed_backends(local.cluster_ip(Family::V4, PORT));
    assert!(!backends.contains(&w.backends[2].port(Family::V4, TARGET)));
}

#[test]
fn a_reboot_without_the_apiserver_serves_from_the_snapshot() {
    let w = after_a_death_and_an_outage();
    w.here().proxy().stop();
    fs::remove_dir_all(w.here().agent().bpffs()).unwrap();
    let dial = w
        .client
        .dial(Protocol::Tcp, w.web.cluster_ip(Family::V4, PORT));
    eventually("the kernel has lost everything", SETTLE, || {
        dial.timeout(Duration::from_millis(200)).ask().is_err()
    });

    w.start_agent(&NEVER_EVICT);
    assert_eq!(w.has_backends(&w.web, &w.backends[..2]), Ok(()));
    w.traffic().finish();
}

#[test]
fn an_unusable_snapshot_is_set_aside_with_a_warning() {
    let w = World::start(from_files(), &[]);
    let traffic = w.traffic();
    type Damage = fn(&str) -> String;
    let damages: [(&str, Damage); 3] = [
        ("truncated", |text| text[..text.len() / 2].to_owned()),
        ("corrupt", |text| text.replace("8080", "8081")),
        ("format 2", |text| {
            text.replacen("snapshot 1", "snapshot 2", 1)
        }),
    ];
    for (cause, damage) in damages {
        w.here().proxy().stop();
        let damaged = damage(&fs::read_to_string(snapshot(&w)).unwrap());
        fs::write(snapshot(&w), &damaged).unwrap();
        w.start_agent(&[]);
        w.wait_for_log(&["WARN", cause, "set aside"]);
        // Only then does its next snapshot hold the Service.
        w.wait_for_log(&["the maps hold the full list"]);

        let mut files = fs::read_dir(w.here().agent().state_dir())
            .unwrap()
            .map(|entry| entry.unwrap().path());
        assert!(files.any(|path| path != snapshot(&w)
            && fs::read_to_string(&path).is_ok_and(|text| text == damaged)));
    }
    traffic.finish();
}

fn mount_disk(folder: &Path, flags: MsFlags) {
    fs::create_dir_all(folder).unwrap();
    // A file that is being written makes it too busy to become read-only.
    eventually("the disk is mounted", SETTLE, || {
        mount(
            Some("tmpfs"),
            folder,
            Some("tmpfs"),
            flags,
            Some("size=256k"),
        )
    });
}

#[test]
fn a_full_or_read_only_disk_stops_only_the_saving() {
    let w = World::without_agent(from_files());
    let folder = w.here().agent().state_dir();
    mount_disk(&folder, MsFlags::empty());
    w.start_agent(&[]);
    let traffic = w.traffic();

    // A save that was under way would free the last snapshot's room.
    w.here().proxy().stop();
    let filler = folder.join("filler");
    fs::write(&filler, vec![0; 1 << 20]).unwrap_err();
    w.start_agent(&[]);
    w.move_web_to(&w.backends[..1]);
    w.wait_for_log(&["WARN", "cannot save the snapshot", "No space left"]);
    assert!(w.here().metric("holdfast_snapshot_errors_total") > 0.0);
    assert_eq!(w.healthz().status, 200);
    assert!(
        fs::read(snapshot(&w))
            .unwrap()
            .starts_with(b"holdfast-snapshot"),
        "the last one is kept"
    );
    fs::remove_file(filler).unwrap();
    w.wait_for_log(&["being saved again"]);

    mount_disk(&folder, MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY);
    w.restart_agent(&[]);
    w.move_web_to(&w.backends);
    w.wait_for_log(&["WARN", "cannot save the snapshot", "Read-only"]);
    traffic.finish();
}
