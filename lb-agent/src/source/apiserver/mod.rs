//! Objects from the apiserver, whichever of them answers.
//!
//! [`follower`] makes every decision. This module is its shell: it runs the requests, each as a task
//! of its own, and passes the replies back.

mod api;
mod connection;
mod credentials;
pub mod follower;
mod http;
mod recorder;
mod transport;

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use hyper::{StatusCode, Uri};
use kube::client::AuthError;
use tokio::{
    sync::{mpsc, oneshot},
    task::AbortHandle,
    time::{sleep_until, timeout},
};

use self::{
    api::Api,
    follower::{Failure, Follower, Output, Reply, Request, Server, Ticket},
    recorder::Recorder,
};
pub use self::{
    connection::{Connection, Watched, collection},
    credentials::Credentials,
};
use super::{SharedStatus, printable};
use crate::{
    events::Notice,
    health::Clock,
    model::{Change, NodeName},
};

/// Replies that may wait for the follower before the watches have to.
const REPLY_QUEUE: usize = 256;

/// Three name servers that are tried twice take half of it.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

/// What the agent can tell the source.
pub enum Hint {
    /// Have this Node fetched, as soon as an apiserver answers.
    FetchNode(NodeName),
    /// The endpoints of `default/kubernetes`, to fall back on.
    Apiservers(Vec<SocketAddr>),
    /// Tell of this in an Event, if Events are on.
    Event(Notice),
}

enum Message {
    Connected(Api),
    Reply(Reply),
}

struct Shell {
    follower: Follower,
    clock: Clock,
    connector: Connector,
    /// For the server in use.
    api: Option<Api>,
    running: BTreeMap<Ticket, AbortHandle>,
    messages: mpsc::Sender<(Ticket, Message)>,
    changes: mpsc::Sender<Change>,
    logged: Option<(Uri, Failure)>,
}

#[derive(Clone)]
struct Connector {
    credentials: Arc<Credentials>,
    own_node: NodeName,
    status: SharedStatus,
    /// `None` without `--events`.
    recorder: Option<Recorder>,
}

/// Follows the cluster for as long as the agent listens.
pub fn spawn(
    credentials: Credentials,
    own_node: NodeName,
    changes: mpsc::Sender<Change>,
    status: SharedStatus,
    writes_events: bool,
) -> mpsc::UnboundedSender<Hint> {
    let ((hint_sender, hints), (messages, inbox)) =
        (mpsc::unbounded_channel(), mpsc::channel(REPLY_QUEUE));
    let clock = Clock::start();
    let shell = Shell {
        follower: Follower::new(credentials.given().to_vec(), fastrand::u64(..), clock.now()),
        clock,
        connector: Connector {
            credentials: Arc::new(credentials),
            recorder: writes_events.then(|| Recorder::spawn(own_node.clone())),
            own_node,
            status,
        },
        api: None,
        running: BTreeMap::new(),
        messages,
        changes,
        logged: None,
    };
    tokio::spawn(shell.run(hints, inbox));
    hint_sender
}

impl Shell {
    async fn run(
        mut self,
        mut hints: mpsc::UnboundedReceiver<Hint>,
        mut inbox: mpsc::Receiver<(Ticket, Message)>,
    ) -> Option<()> {
        loop {
            while let Some(output) = self.follower.poll(self.clock.now()) {
                match output {
                    Output::Start(ticket, request) => self.start(ticket, request),
                    Output::Cancel(ticket) => self
                        .running
                        .remove(&ticket)
                        .iter()
                        .for_each(AbortHandle::abort),
                    Output::Change(change) => self.changes.send(change).await.ok()?,
                }
            }
            self.publish();
            let due = self.follower.next_due().map(|due| self.clock.instant(due));
            tokio::select! {
                // A reply that has waited for us is not overdue.
                biased;
                hint = hints.recv() => match hint? {
                    Hint::FetchNode(name) => self.follower.want_node(name, self.clock.now()),
                    Hint::Apiservers(addresses) => self.follower.learn(self.connector.credentials.urls_to_learn(&addresses)),
                    Hint::Event(notice) => if let Some(recorder) = &self.connector.recorder {
                        recorder.record(notice);
                    },
                },
                message = inbox.recv() => self.on_message(message?),
                () = sleep_until(due.unwrap_or_else(std::time::Instant::now).into()), if due.is_some() => {}
            }
        }
    }

    fn on_message(&mut self, (ticket, message): (Ticket, Message)) {
        let reply = match message {
            Message::Reply(reply) => reply,
            Message::Connected(api) => {
                if self.running.contains_key(&ticket) {
                    self.api = Some(api);
                }
                Reply::Done
            }
        };
        if let (Reply::NodeCount(count), Some(recorder)) = (&reply, &self.connector.recorder) {
            recorder.set_node_count(*count);
        }
        self.follower.on_reply(ticket, reply, self.clock.now());
    }

    fn start(&mut self, ticket: Ticket, request: Request) {
        let (connector, api, messages) = (
            self.connector.clone(),
            self.api.clone(),
            self.messages.clone(),
        );
        let task = tokio::spawn(async move {
            // It fails only when the shell has stopped.
            let send = async |message| _ = messages.send((ticket, message)).await;
            let report = |reply| send(Message::Reply(reply));
            let last = match request {
                Request::Connect(server) => connector.connect(server).await.map(Message::Connected),
                Request::Try(server) => connector.try_server(server).await.map(Message::Reply),
                request => ask(api, request, report).await.map(Message::Reply),
            };
            send(last.unwrap_or_else(|error| Message::Reply(Reply::Failed(classify(error))))).await;
        });
        self.running.insert(ticket, task.abort_handle());
    }

    fn publish(&mut self) {
        let (follower, error) = (&self.follower, self.follower.error());
        let describe = |(url, failure)| format!("{url}: {failure}");
        if error != self.logged.as_ref().map(|(url, failure)| (url, failure)) {
            error
                .map(describe)
                .inspect(|error| tracing::warn!("waiting for the apiserver at {error}"));
            self.logged = error.map(|(url, failure)| (url.clone(), failure.clone()));
        }
        if let Some(recorder) = &self.connector.recorder {
            let api = self.api.as_ref().filter(|_| follower.is_connected());
            recorder.set_connection(api.map(|api| Connection(api.client.clone())));
        }
        self.connector.status.edit(|status| {
            status.location = follower.server().url.to_string();
            status.is_connected = follower.is_connected();
            status.contact = follower
                .current_at()
                .map(|moment| self.clock.instant(moment));
            (status.error, status.errors) = (error.map(describe), follower.errors());
        });
    }
}

async fn ask<Reported: Future<Output = ()>>(
    api: Option<Api>,
    request: Request,
    report: impl Fn(Reply) -> Reported,
) -> Result<Reply> {
    let api = api.context("there is no connection yet")?;
    match request {
        Request::List(topic) => api.list(topic).await,
        Request::Watch {
            topic,
            version,
            timeout,
        } => api.watch((topic, version, timeout), report).await,
        Request::Revision(topic) => api.revision(topic).await,
        Request::GetNode(name) => api.get_node(&name).await,
        Request::CountNodes => api.count_nodes().await,
        Request::Heartbeat | Request::Connect(_) | Request::Try(_) => api.heartbeat().await,
    }
}

fn classify(error: anyhow::Error) -> Failure {
    // These errors quote what a credential plugin printed, which may be a credential.
    let of_plugin = error.chain().find_map(|cause| match cause.downcast_ref()? {
        AuthError::AuthExecRun { out, .. } => Some(format!(
            "the credential plugin has failed with {}",
            out.status
        )),
        AuthError::AuthExecParse(_) => {
            Some("the credential plugin has printed no valid credential".to_owned())
        }
        _ => None,
    });
    let describe =
        |error| Failure::Unreachable(of_plugin.unwrap_or_else(|| printable(&format!("{error:#}"))));
    error.downcast().unwrap_or_else(describe)
}

async fn connect(credentials: &Credentials, server: &Server) -> Result<kube::Client> {
    let (config, proxy) = credentials.config(server).await?;
    // A thread of the runtime's that hangs in a plugin would keep the agent from exiting.
    let (sender, client) = oneshot::channel();
    let runtime = tokio::runtime::Handle::current();
    std::thread::Builder::new().spawn(move || {
        let _entered = runtime.enter();
        let _ = sender.send(transport::client(&config, proxy));
    })?;
    let client = timeout(CONNECT_TIMEOUT, client).await;
    client.context("the credential plugin or the name servers do not answer")??
}

impl Connector {
    async fn connect(self, server: Server) -> Result<Api> {
        Ok(Api {
            client: connect(&self.credentials, &server).await?,
            own_node: self.own_node,
            status: self.status,
            recorder: self.recorder,
        })
    }

    /// A server that will not let us ask whether it is well counts as well.
    async fn try_server(self, server: Server) -> Result<Reply> {
        match self
            .connect(server)
            .await?
            .heartbeat()
            .await
            .map_err(classify)
        {
            Err(Failure::Refused { code, .. }) if code == StatusCode::FORBIDDEN => Ok(Reply::Done),
            result => Ok(result?),
        }
    }
}
