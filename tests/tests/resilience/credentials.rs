//! The ways by which a kubeconfig can lead to the real apiserver.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::mpsc;
use std::{fs, thread};

use lb_tests::Family::V4;
use lb_tests::{Host, Proxy, SETTLE, eventually, lab_path, write_file};
use nix::mount::{MsFlags, mount};
use serde_json::{Value, json};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, ResourceRecord, TYPE};

use crate::world::{World, with_apiserver};

/// Starts the agent again, with patches to its kubeconfig's cluster and user, and more variables.
fn start_with(w: &World, cluster: Value, user: Value, variables: &[(&str, &str)]) {
    let mut config: Value =
        serde_json::from_slice(&fs::read(lab_path("kubeconfig")).unwrap()).unwrap();
    json_patch::merge(&mut config["clusters"][0]["cluster"], &cluster);
    json_patch::merge(&mut config["users"][0]["user"], &user);
    let path = write_file("changed.kubeconfig", config.to_string());
    w.here().proxy().stop();
    w.here()
        .set_source(format!("--kubeconfig={}", path.display()));
    w.here().start_proxy(Proxy::holdfast());
    w.here().proxy().kill();
    w.here()
        .proxy()
        .start_with(|command| _ = command.envs(variables.iter().copied()));
    w.here().wait_for_proxy();
}

fn is_listed(w: &World) -> bool {
    w.here().agent().json::<Value>("status")["source"]["listed"] == true
}

#[track_caller]
fn wait_until_listed(w: &World) {
    eventually("the agent has listed", 2 * SETTLE, || is_listed(w));
}

/// An HTTP proxy that leads only to `server`. It reports each request's first line.
fn start_proxy(host: &Host, server: SocketAddr) -> (String, mpsc::Receiver<String>) {
    let listener = host
        .enter(|| TcpListener::bind(host.port(V4, 3128)))
        .unwrap();
    let (url, (report, requests)) = (
        format!("http://{}", listener.local_addr().unwrap()),
        mpsc::channel(),
    );
    let tunnel = move |mut client: TcpStream, report: mpsc::Sender<String>| {
        let head = BufReader::new(&client).lines().map_while(Result::ok);
        let head: Vec<_> = head.take_while(|line| !line.is_empty()).collect();
        let _ = head.first().map(|line| report.send(line.clone()));
        let upstream = TcpStream::connect(server)?;
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &upstream, &mut &client));
            io::copy(&mut &client, &mut &upstream)
        })
    };
    // A thread is in the network namespace of the one that started it.
    host.enter(|| {
        thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok).take(100) {
                let report = report.clone();
                thread::spawn(move || tunnel(client, report));
            }
        })
    });
    (url, requests)
}

/// Gives every name the one address, until it has been left alone for a while.
fn start_name_server(host: &Host, address: std::net::Ipv4Addr) {
    let socket = host.enter(|| UdpSocket::bind(host.port(V4, 53))).unwrap();
    socket.set_read_timeout(Some(2 * SETTLE)).unwrap();
    thread::spawn(move || {
        let mut buffer = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut buffer) {
            let mut reply = Packet::parse(&buffer[..length]).unwrap().into_reply();
            let question = &reply.questions[0];
            if question.qtype == TYPE::A.into() {
                let record = ResourceRecord::new(
                    question.qname.clone(),
                    CLASS::IN,
                    0,
                    RData::A(address.into()),
                );
                reply.answers.push(record);
            }
            reply.set_flags(simple_dns::PacketFlag::RECURSION_AVAILABLE);
            socket
                .send_to(&reply.build_bytes_vec().unwrap(), client)
                .unwrap();
        }
    });
}

#[test]
fn proxies_are_used_and_bypassed_as_kubectl_would() {
    let w = World::start(with_apiserver(), &[]);
    let server = w.lab.node(0).port(V4, 6443);
    let (proxy, requests) = start_proxy(w.lab.router(), server);
    let expect_tunnel = |expected: bool| {
        wait_until_listed(&w);
        let line = format!("CONNECT {server} HTTP/1.1");
        assert_eq!(requests.try_iter().last(), expected.then_some(line));
    };
    let network = format!("example.org,{}/24", server.ip());
    start_with(
        &w,
        json!({}),
        json!({}),
        &[("HTTPS_PROXY", &proxy), ("NO_PROXY", &network)],
    );
    expect_tunnel(false);
    start_with(
        &w,
        json!({}),
        json!({}),
        &[("HTTPS_PROXY", &proxy), ("NO_PROXY", "example.org")],
    );
    expect_tunnel(true);
    start_with(
        &w,
        json!({ "proxy-url": proxy }),
        json!({}),
        &[("NO_PROXY", &network)],
    );
    expect_tunnel(true);
}

#[test]
fn an_old_certificate_a_failing_plugin_and_a_dead_name_server_all_lead_there() {
    let w = World::start(with_apiserver(), &[]);
    let [certificate, key] = w.lab.control_plane().version_1_certificate();
    start_with(
        &w,
        json!({}),
        json!({ "token": null, "client-certificate": certificate, "client-key": key }),
        &[],
    );
    wait_until_listed(&w);

    let (runs, token) = (lab_path("runs"), lab_path("token"));
    let script = format!(
        "echo >> {}; sleep 2; cat {} || ! echo SECRET",
        runs.display(),
        token.display()
    );
    let version = "client.authentication.k8s.io/v1";
    let exec = json!({ "apiVersion": version, "command": "sh", "args": ["-c", script], "interactiveMode": "Never" });
    start_with(&w, json!({}), json!({ "token": null, "exec": exec }), &[]);
    // Each answer of `/healthz` comes within the lab's time-out, so the plugin stalls nothing.
    eventually("the plugin has failed and runs again", SETTLE, || {
        assert_eq!(
            w.here()
                .get(w.here().port(V4, 10_256), "/healthz")
                .unwrap()
                .status,
            200
        );
        fs::read(&runs).is_ok_and(|runs| runs.len() >= 2)
    });
    w.wait_for_log(&["WARN", "the credential plugin has failed"]);
    assert!(!is_listed(&w) && !w.here().proxy().log().contains("SECRET"));
    let credential =
        json!({ "apiVersion": version, "kind": "ExecCredential", "status": { "token": "proxy" } });
    fs::write(token, credential.to_string()).unwrap();
    wait_until_listed(&w);

    let (dead, living) = (w.lab.outside(), w.lab.router());
    let _deaf = dead.enter(|| UdpSocket::bind(dead.port(V4, 53))).unwrap();
    start_name_server(living, w.lab.node(0).addresses().v4);
    let servers = [dead, living].map(|host| format!("nameserver {}\n", host.address(V4)));
    // Only this lab sees the mount.
    let file = write_file("resolv.conf", servers.concat());
    mount(
        Some(&file),
        "/etc/resolv.conf",
        None::<&str>,
        MsFlags::MS_BIND,
        None::<&str>,
    )
    .unwrap();
    start_with(
        &w,
        json!({ "server": "https://kubernetes.default.svc:6443" }),
        json!({}),
        &[],
    );
    eventually("the agent has listed, by name", 2 * SETTLE, || {
        let source = &w.here().agent().json::<Value>("status")["source"];
        source["listed"] == true && source["location"] == "https://kubernetes.default.svc:6443/"
    });
}
