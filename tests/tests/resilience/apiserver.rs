//! Apiservers that are away, silent, overloaded, slow or not who they claim to be.

use std::fs;
use std::io::Read;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use lb_tests::{Endpoint, Family, Lab, Object, Pod, Proxy, SETTLE, Service, Source, eventually};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{AlertDescription, ServerConfig, ServerConnection};
use serde_json::{Value, json};

use crate::fake_apiserver::FakeApiserver;
use crate::world::{PORT, TARGET, World, from_files, with_apiserver};

const API_PORT: u16 = 6443;

fn fake_address(w: &World) -> SocketAddr {
    w.lab.router().port(Family::V4, API_PORT)
}

/// Points the agent at the fake apiserver, with this token.
fn write_kubeconfig(w: &World, token: &str) {
    let path = w.here().agent().state_dir().with_file_name("kubeconfig");
    let kubeconfig = json!({
        "clusters": [{ "name": "fake", "cluster": { "server": format!("http://{}", fake_address(w)) } }],
        "users": [{ "name": "fake", "user": { "token": token } }],
        "contexts": [{ "name": "fake", "context": { "cluster": "fake", "user": "fake" } }],
        "current-context": "fake",
    });
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, kubeconfig.to_string()).unwrap();
    w.here()
        .set_source(format!("--kubeconfig={}", path.display()));
}

fn objects(w: &World, services: &[(&Service, &[Pod])]) -> Vec<Value> {
    let manifests = |(service, pods): &(&Service, &[Pod])| {
        [service.manifests(), service.slices(*pods).manifests()].concat()
    };
    services
        .iter()
        .flat_map(manifests)
        .chain([w.here().manifest()])
        .collect()
}

fn start_fake(w: &World) -> FakeApiserver {
    FakeApiserver::start(w.lab.router(), fake_address(w), |state| {
        state.token = "first".to_owned();
        state.objects = objects(w, &[(&w.web, &w.backends)]);
    })
}

fn with_fake() -> (FakeApiserver, World) {
    let w = World::without_agent(from_files());
    write_kubeconfig(&w, "first");
    let api = start_fake(&w);
    w.start_agent(&[]);
    (api, w)
}

/// When each request came that starts like this.
fn requests(api: &FakeApiserver, start: &str) -> Vec<Instant> {
    let state = api.state();
    let matching = state
        .requests
        .iter()
        .filter(|(target, _)| target.starts_with(start));
    matching.map(|(_, time)| *time).collect()
}

#[test]
fn a_node_that_cannot_be_fetched_is_all_that_is_asked_for_again() {
    let w = World::without_agent(from_files());
    write_kubeconfig(&w, "first");
    let api = start_fake(&w);
    api.change(|state| state.node_status = Some(429));
    w.start_agent(&[]);
    for code in [429, 500, 503] {
        api.change(|state| state.node_status = Some(code));
        w.wait_for_log(&["WARN", &format!("status {code}")]);
    }
    assert!(requests(&api, "/api/v1/nodes/master").len() >= 3);
    assert_eq!(requests(&api, "/api/v1/services?&watch").len(), 1);
}

#[test]
fn an_unreachable_apiserver_is_waited_for() {
    let w = World::without_agent(from_files());
    write_kubeconfig(&w, "first");
    w.here().start_proxy(Proxy::holdfast());
    w.wait_for_log(&[
        "WARN",
        "waiting for the apiserver",
        &fake_address(&w).to_string(),
    ]);
    eventually("the agent has tried thrice", SETTLE, || {
        assert_eq!(w.healthz().status, 503);
        w.here().metric("holdfast_source_errors_total") >= 3.0
    });

    let _api = start_fake(&w);
    w.here().wait_for_proxy();
    w.traffic().finish();
}

#[test]
fn health_ports_stay_up_while_the_apiserver_is_away() {
    let (api, w) = with_fake();
    let local = w
        .lab
        .service("local")
        .tcp_and_udp(PORT, TARGET)
        .load_balancer(w.here().virtual_ips());
    let local = local.spec(json!({ "externalTrafficPolicy": "Local" }));
    api.change(|state| {
        state.objects = objects(&w, &[(&w.web, &w.backends), (&local, &w.backends[..1])])
    });
    let check = || {
        w.lab.outside().get(
            w.here().port(Family::V4, local.health_check_port()),
            "/healthz",
        )
    };
    eventually("the health-check port is open", SETTLE, check);

    let traffic = w.traffic();
    drop(api);
    eventually("the outage shows in the metrics", SETTLE, || {
        assert_eq!((w.healthz().status, check().unwrap().status), (200, 200));
        w.here().metric("holdfast_source_staleness_seconds") > 3.0
    });
    traffic.finish();
}

#[test]
fn an_expired_watch_and_a_rotated_token_end_in_exactly_the_apiservers_set() {
    let (api, w) = with_fake();
    let (before, traffic) = (w.inventory(), w.traffic());
    let extra = w.lab.service("extra").tcp_and_udp(PORT, TARGET);
    api.change(|state| {
        state.objects = objects(&w, &[(&w.web, &w.backends[..1]), (&extra, &w.backends)])
    });
    w.wait_for_backends(&w.web, &w.backends[..1]);
    w.wait_for_backends(&extra, &w.backends);

    api.change(|state| {
        state.token = "second".to_owned();
        state.objects = objects(&w, &[(&w.web, &w.backends)]);
        state.restart();
    });
    w.wait_for_log(&["WARN", "401"]);
    assert_eq!(w.has_backends(&extra, &w.backends), Ok(()));
    write_kubeconfig(&w, "second");
    w.wait_for_inventory(&before);
    traffic.finish();
}

#[test]
fn an_overloaded_apiserver_is_asked_ever_less_often() {
    let (api, w) = with_fake();
    let traffic = w.traffic();
    api.change(|state| {
        state.is_overloaded = true;
        state.objects = objects(&w, &[(&w.web, &w.backends[1..])]);
        state.requests.clear();
        state.restart();
    });
    w.wait_for_log(&["WARN", "429"]);
    // A busy machine can only lengthen a wait.
    eventually("the agent waits a second between requests", SETTLE, || {
        let times = requests(&api, "/api/v1/services?&watch");
        assert!(times.len() < 10, "{times:?}");
        times
            .windows(2)
            .any(|pair| pair[1] - pair[0] > Duration::from_secs(1))
    });

    api.change(|state| state.is_overloaded = false);
    w.wait_for_backends(&w.web, &w.backends[1..]);
    traffic.finish();
}

#[test]
fn nothing_is_pruned_while_the_slices_are_slow_to_arrive() {
    let (api, w) = with_fake();
    let traffic = w.traffic();
    w.here().proxy().stop();
    // The pinned maps are then all that the agent has.
    fs::remove_file(w.here().agent().state_dir().join("snapshot")).unwrap();
    api.change(|state| {
        state.holds_slices = true;
        state.requests.clear();
        state.objects = objects(&w, &[(&w.web, &w.backends[..2])]);
    });
    w.start_agent(&[]);
    eventually("the Services have been listed", SETTLE, || {
        !requests(&api, "/api/v1/services?&labelSelector").is_empty()
    });
    traffic.finish();
    assert_eq!(w.has_backends(&w.web, &w.backends), Ok(()));

    api.change(|state| state.holds_slices = false);
    w.wait_for_backends(&w.web, &w.backends[..2]);
}

#[test]
fn a_silent_apiserver_is_evicted_and_left_for_a_learned_one_until_it_is_back() {
    let w = World::start(Lab::builder().source(Source::ApiServers(3)), &[]);
    let apiservers = |state: &str| {
        let backends = w.here().agent().backends().into_iter();
        let found = backends.filter(|backend| backend.port == API_PORT && backend.state == state);
        found.map(|backend| backend.address).collect::<Vec<_>>()
    };
    eventually("the agent knows all three", 2 * SETTLE, || {
        apiservers("healthy").len() == 3
    });
    let traffic = w.traffic();

    // The kubeconfig names only this one.
    let master = w.lab.node(0);
    master.cut();
    eventually("it is evicted", SETTLE, || {
        apiservers("evicted").contains(&master.address(Family::V4))
    });
    w.move_web_to(&w.backends[..1]);
    traffic.finish();

    master.restore();
    let given = format!("https://{}/", master.port(Family::V4, API_PORT));
    eventually("the agent has returned", 3 * SETTLE, || {
        w.here().agent().json::<Value>("status")["source"]["location"] == given
    });
    w.move_web_to(&w.backends);
}

#[test]
fn a_learned_apiserver_with_a_foreign_certificate_is_told_nothing() {
    let w = World::start(with_apiserver(), &["--health=off"]);
    let impostor = w.lab.outside();
    let listener = impostor
        .enter(|| TcpListener::bind(impostor.port(Family::V4, API_PORT)))
        .unwrap();
    listener.set_nonblocking(true).unwrap();
    let slices = w
        .lab
        .service("kubernetes")
        .slices([Endpoint::at(impostor.addresses())])
        .suffix("impostor");
    w.lab.apply(
        &slices
            .patch(json!({ "ports": [{ "name": "https", "protocol": "TCP", "port": API_PORT }] })),
    );
    eventually("the agent has learned of it", SETTLE, || {
        w.here()
            .agent()
            .backends()
            .iter()
            .any(|backend| backend.address == impostor.address(Family::V4))
    });

    w.lab.apiserver(0).kill();
    let (mut stream, _) = eventually("the agent tries it", SETTLE, || listener.accept());
    stream.set_read_timeout(Some(SETTLE)).unwrap();
    let mut tls = self_signed("kubernetes.default.svc");
    let error = rustls::Stream::new(&mut tls, &mut stream)
        .read(&mut [0])
        .unwrap_err();
    let alert = rustls::Error::AlertReceived(AlertDescription::UnknownCA);
    assert_eq!(
        error.get_ref().and_then(|cause| cause.downcast_ref()),
        Some(&alert),
        "{error}"
    );
}

#[expect(
    deprecated,
    reason = "ring builds far sooner than aws-lc; this key lasts for one test"
)]
fn self_signed(name: &str) -> ServerConnection {
    let identity = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let config =
        ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .with_safe_default_protocol_versions()
            .and_then(|config| {
                config
                    .with_no_client_auth()
                    .with_single_cert(vec![identity.cert.into()], key.into())
            });
    ServerConnection::new(Arc::new(config.unwrap())).unwrap()
}
