//! An apiserver that misbehaves on demand, which a real one will not.
//!
//! Otherwise it answers as the real one does, and `contract` holds both to that.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use lb_tests::Host;
use serde_json::{Value, json};
use socket2::SockRef;

/// As in a real cluster, there are versions before the first that a watch can start from.
const FIRST_VERSION: u64 = 100;

#[derive(Default)]
pub struct State {
    pub objects: Vec<Value>,
    pub token: String,
    /// Answer every new request but `/livez` with 429.
    pub is_overloaded: bool,
    /// Keep lists of EndpointSlices waiting.
    pub holds_slices: bool,
    /// Answer requests for single Nodes with this status.
    pub node_status: Option<u16>,
    /// Each request's path with its query, and when it came.
    pub requests: Vec<(String, Instant)>,
    /// `objects` as they were last published, with their versions, by kind and name.
    stored: BTreeMap<(String, String), Value>,
    /// The event at index `n` has the version `FIRST_VERSION + n + 1`.
    events: Vec<Value>,
    /// How many of the events are forgotten.
    forgotten: usize,
    restarts: u32,
}

impl State {
    /// Ends every watch and forgets the history, so that only a new list shows the last changes.
    pub fn restart(&mut self) {
        self.publish();
        (self.forgotten, self.restarts) = (self.events.len(), self.restarts + 1);
    }

    fn version(&self) -> u64 {
        FIRST_VERSION + self.events.len() as u64
    }

    fn publish(&mut self) {
        let key = |object: &Value| {
            let text = |value: &Value| value.as_str().unwrap().to_owned();
            (text(&object["kind"]), text(&object["metadata"]["name"]))
        };
        let wanted: BTreeMap<_, _> = self
            .objects
            .iter()
            .map(|object| (key(object), object.clone()))
            .collect();
        let mut old = std::mem::take(&mut self.stored);
        for (key, mut object) in wanted {
            let before = old.remove(&key);
            if let Some(before) = &before {
                object["metadata"]["resourceVersion"] =
                    before["metadata"]["resourceVersion"].clone();
            }
            if before.as_ref() != Some(&object) {
                self.record(
                    if before.is_some() {
                        "MODIFIED"
                    } else {
                        "ADDED"
                    },
                    &mut object,
                );
            }
            self.stored.insert(key, object);
        }
        old.values_mut()
            .for_each(|object| self.record("DELETED", object));
    }

    fn record(&mut self, kind: &str, object: &mut Value) {
        object["metadata"]["resourceVersion"] = (self.version() + 1).to_string().into();
        self.events.push(json!({ "type": kind, "object": object }));
    }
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
        state.publish();
        self.shared.changed.notify_all();
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.shared.state.lock().unwrap()
    }
}

impl Drop for FakeApiserver {
    fn drop(&mut self) {
        SockRef::from(&self.listener)
            .shutdown(Shutdown::Both)
            .unwrap();
        self.change(|state| {
            state.holds_slices = false;
            state.restart();
        });
    }
}

/// A request for objects of one kind.
struct Query {
    kind: &'static str,
    parameters: BTreeMap<String, String>,
}

impl Query {
    fn number(&self, name: &str) -> Option<u64> {
        self.parameters.get(name)?.parse().ok()
    }

    /// It knows the selectors that the agent uses: a name, and labels that must be absent.
    fn selects(&self, object: &Value) -> bool {
        let terms = |name| {
            self.parameters
                .get(name)
                .into_iter()
                .flat_map(|terms| terms.split(','))
        };
        let metadata = &object["metadata"];
        object["kind"] == self.kind
            && terms("fieldSelector")
                .all(|term| term.strip_prefix("metadata.name=") == metadata["name"].as_str())
            && terms("labelSelector").all(|term| metadata["labels"][&term[1..]].is_null())
    }

    fn list(&self, state: &State) -> Value {
        let items: Vec<_> = state
            .stored
            .values()
            .filter(|object| self.selects(object))
            .collect();
        let start = self.number("continue").unwrap_or(0) as usize;
        let end = self
            .number("limit")
            .map_or(items.len(), |limit| items.len().min(start + limit as usize));
        let mut metadata = json!({ "resourceVersion": state.version().to_string() });
        if end < items.len() {
            metadata["continue"] = end.to_string().into();
            metadata["remainingItemCount"] = (items.len() - end).into();
        }
        json!({ "metadata": metadata, "items": items[start.min(end)..end] })
    }
}

fn status(code: u16) -> Value {
    json!({ "kind": "Status", "code": code, "message": "the fake apiserver says no" })
}

fn respond(mut stream: &TcpStream, code: u16, body: impl std::fmt::Display) -> io::Result<()> {
    write!(
        stream,
        "HTTP/1.1 {code} \r\nConnection: close\r\n\r\n{body}"
    )
}

impl Shared {
    fn converse(&self, stream: &TcpStream) -> io::Result<()> {
        let lines = BufReader::new(stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let target = head
            .first()
            .and_then(|line| line.split(' ').nth(1))
            .unwrap_or_default();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let refuse = |code| respond(stream, code, status(code));

        let mut state = self.state.lock().unwrap();
        state.requests.push((target.to_owned(), Instant::now()));
        let bearer = format!("Bearer {}", state.token);
        let kind = match path {
            _ if !head.iter().any(|line| line.ends_with(&bearer)) => return refuse(401),
            "/livez" => return respond(stream, 200, "ok"),
            _ if state.is_overloaded => return refuse(429),
            "/api/v1/services" => "Service",
            "/apis/discovery.k8s.io/v1/endpointslices" => "EndpointSlice",
            "/api/v1/nodes" => "Node",
            _ => {
                let name = path.strip_prefix("/api/v1/nodes/").unwrap_or_default();
                return match (
                    state.node_status,
                    state.stored.get(&("Node".into(), name.into())),
                ) {
                    (None, Some(node)) => respond(stream, 200, node),
                    (code, _) => refuse(code.unwrap_or(404)),
                };
            }
        };
        let parameters = form_urlencoded::parse(query.as_bytes())
            .into_owned()
            .collect();
        let query = Query { kind, parameters };
        if query.parameters.contains_key("watch") {
            return self.watch(stream, &query, state);
        }
        let is_held = |state: &mut State| kind == "EndpointSlice" && state.holds_slices;
        respond(
            stream,
            200,
            query.list(&self.changed.wait_while(state, is_held).unwrap()),
        )
    }

    fn watch(
        &self,
        mut stream: &TcpStream,
        query: &Query,
        mut state: MutexGuard<State>,
    ) -> io::Result<()> {
        respond(stream, 200, "")?;
        let end =
            Instant::now() + Duration::from_secs(query.number("timeoutSeconds").unwrap_or(1800));
        let mut next = match query.number("resourceVersion") {
            Some(version) if version < FIRST_VERSION + state.forgotten as u64 => {
                return writeln!(
                    stream,
                    "{}",
                    json!({ "type": "ERROR", "object": status(410) })
                );
            }
            Some(version) => (version - FIRST_VERSION) as usize,
            None => {
                for object in state.stored.values().filter(|object| query.selects(object)) {
                    writeln!(stream, "{}", json!({ "type": "ADDED", "object": object }))?;
                }
                state.events.len()
            }
        };
        let restarts = state.restarts;
        while state.restarts == restarts && Instant::now() < end {
            for event in state.events.iter().skip(next) {
                if query.selects(&event["object"]) {
                    writeln!(stream, "{event}")?;
                }
            }
            next = next.max(state.events.len());
            state = self
                .changed
                .wait_timeout(state, end - Instant::now())
                .unwrap()
                .0;
        }
        Ok(())
    }
}
