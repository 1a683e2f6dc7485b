//! Clients of the health, metrics and admin listeners that take too much.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::thread;

use lb_tests::{Addresses, SETTLE, eventually};
use socket2::Socket;

use crate::world::{HEALTH_PORT, World, from_files};

const METRICS_PORT: u16 = 10_249;
const MOST_CONNECTIONS: usize = 64;

#[test]
fn listeners_bound_their_connections_request_size_and_time() {
    let w = &World::start(from_files(), &[]);
    let admin = w.here().agent().state_dir().join("admin.sock");
    assert_eq!(
        fs::metadata(&admin).unwrap().permissions().mode() & 0o777,
        0o600
    );

    let traffic = w.traffic();
    // Each has a time-out to wait for.
    thread::scope(|scope| {
        for (port, path) in [(HEALTH_PORT, "/healthz"), (METRICS_PORT, "/metrics")] {
            let address = SocketAddr::from((Addresses::LOOPBACK.v4, port));
            let connect = move || {
                w.here()
                    .enter(|| TcpStream::connect(address))
                    .unwrap()
                    .into()
            };
            let ask = move || assert_eq!(w.here().get(address, path).unwrap().status, 200);
            scope.spawn(move || {
                assert_bounded(connect, ask, &format!("GET {path} HTTP/1.1\r\nPadding: "))
            });
        }
        let connect = || UnixStream::connect(&admin).unwrap().into();
        assert_bounded(
            connect,
            || assert!(!w.here().agent().backends().is_empty()),
            "\"",
        );
    });
    traffic.finish();
}

/// `opening` starts a request, and any amount of letters may follow it.
fn assert_bounded(connect: impl Fn() -> Socket, ask: impl Fn(), opening: &str) {
    let start_request = || {
        let mut socket = connect();
        socket.write_all(opening.as_bytes()).unwrap();
        socket
    };
    let still_open =
        |sockets: &[Socket]| sockets.iter().filter(|socket| !is_closed(socket)).count();

    let idle: Vec<_> = (0..2 * MOST_CONNECTIONS).map(|_| start_request()).collect();
    // Connections are accepted in order, so all the others have been by the time of this answer.
    ask();
    let open = still_open(&idle);
    assert!(
        (1..=MOST_CONNECTIONS).contains(&open),
        "{open} connections are open"
    );

    let mut endless = start_request();
    endless.set_write_timeout(Some(SETTLE)).unwrap();
    let refusal = endless.write_all(&vec![b'a'; 64 << 20]).unwrap_err();
    assert!(
        matches!(
            refusal.kind(),
            ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
        ),
        "{refusal}"
    );
    assert!(
        still_open(&idle) > 0,
        "it was the time-out that ended the endless request"
    );

    eventually("idle connections are closed", SETTLE, || {
        still_open(&idle) == 0
    });
    ask();
}

fn is_closed(mut socket: &Socket) -> bool {
    socket.set_nonblocking(true).unwrap();
    !socket
        .read_to_end(&mut Vec::new())
        .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}
