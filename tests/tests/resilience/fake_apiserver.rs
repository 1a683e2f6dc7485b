//! An apiserver that misbehaves on demand, which a real one will not.
//!
//! It keeps no history: every change expires all watches, so only a new list shows it.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Instant;

use lb_tests::Host;
use serde_json::{Value, json};
use socket2::SockRef;

#[derive(Default)]
pub struct State {
    pub objects: Vec<Value>,
    pub token: String,
    /// Answer everything with 429.
    pub is_overloaded: bool,
    /// Keep lists of EndpointSlices waiting.
    pub holds_slices: bool,
    /// When each list of Services was asked for.
    pub lists: Vec<Instant>,
    version: u64,
    is_closed: bool,
}

pub struct FakeApiserver {
    shared: Arc<Shared>,
    listener: TcpListener,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

impl FakeApiserver {
    pub fn start(host: &Host, address: SocketAddr, prepare: impl FnOnce(&mut State)) -> Self {
        let server = Self {
            shared: Arc::default(),
            listener: host.enter(|| TcpListener::bind(address)).unwrap(),
        };
        server.change(prepare);
        let (shared, listener) = (
            Arc::clone(&server.shared),
            server.listener.try_clone().unwrap(),
        );
        thread::spawn(move || {
            for stream in listener.incoming().map_while(Result::ok) {
                let shared = Arc::clone(&shared);
                // A client that hangs up is no failure of the test.
                thread::spawn(move || shared.converse(&stream));
            }
        });
        server
    }

    pub fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state();
        change(&mut state);
        state.version += 1;
        self.shared.changed.notify_all();
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.shared.state.lock().unwrap()
    }
}

impl Drop for FakeApiserver {
    fn drop(&mut self) {
        self.change(|state| state.is_closed = true);
        SockRef::from(&self.listener)
            .shutdown(Shutdown::Both)
            .unwrap();
    }
}

impl Shared {
    fn converse(&self, mut stream: &TcpStream) -> io::Result<()> {
        let head: Vec<_> = BufReader::new(stream)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let target = head
            .first()
            .and_then(|line| line.split(' ').nth(1))
            .unwrap_or_default();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let parameter = |name| query.split('&').find_map(|pair| pair.strip_prefix(name));
        let mut respond = |code: u16, body: &str| {
            write!(
                stream,
                "HTTP/1.1 {code} \r\nConnection: close\r\n\r\n{body}"
            )
        };
        let status =
            |code: u16, message| json!({ "kind": "Status", "code": code, "message": message });

        let kind = match path.rsplit('/').next() {
            Some("services") => "Service",
            Some("endpointslices") => "EndpointSlice",
            Some("nodes") => "Node",
            _ => return respond(404, &status(404, "not found").to_string()),
        };
        let mut state = self.state.lock().unwrap();
        let is_watch = parameter("watch=").is_some();
        if kind == "Service" && !is_watch {
            state.lists.push(Instant::now());
        }
        if !head
            .iter()
            .any(|line| line.ends_with(&format!("Bearer {}", state.token)))
        {
            return respond(401, &status(401, "Unauthorized").to_string());
        }
        if state.is_overloaded {
            return respond(429, &status(429, "too many requests").to_string());
        }
        if is_watch {
            respond(200, "")?;
            let since = parameter("resourceVersion=").and_then(|version| version.parse().ok());
            drop(
                self.changed
                    .wait_while(state, |state| Some(state.version) == since),
            );
            let expired =
                json!({ "type": "ERROR", "object": status(410, "too old resource version") });
            return writeln!(stream, "{expired}");
        }
        let is_held =
            |state: &mut State| kind == "EndpointSlice" && state.holds_slices && !state.is_closed;
        let state = self.changed.wait_while(state, is_held).unwrap();
        let items: Vec<_> = state
            .objects
            .iter()
            .filter(|object| object["kind"] == kind)
            .collect();
        respond(200, &json!({ "metadata": { "resourceVersion": state.version.to_string() }, "items": items }).to_string())
    }
}
