//! TCP servers that are slow, broken or odd, and can change their ways while they run.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use socket2::SockRef;

use super::server::bind;
use super::{Poller, Protocol};
use crate::{Family, Host};

const LONGEST_CONNECTION: Duration = Duration::from_secs(60);

/// What a server does with each connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Habit {
    /// It answers the question after a wait within these milliseconds.
    Answers(u64, u64),
    /// It answers before it is asked.
    SpeaksFirst,
    /// It reads, and says nothing.
    Mute,
    Resets,
    /// It does not accept, like a process that has had SIGSTOP.
    Stopped,
    /// It answers any request with this HTTP status, and a redirect to nowhere.
    Http(u16),
}

pub struct HabitServer {
    habit: Arc<Mutex<Habit>>,
    /// The start of the last request.
    request: Arc<Mutex<String>>,
    _poller: Poller,
}

impl Host {
    /// Serves TCP on both of the host's addresses, under its name.
    pub fn serve_with(&self, port: u16, habit: Habit) -> HabitServer {
        let listen = |family| bind(self, Protocol::Tcp, self.port(family, port)).expect("listen");
        let listeners = Family::BOTH.map(|family| TcpListener::from(listen(family)));
        let (habit, request) = (Arc::new(Mutex::new(habit)), Arc::default());
        let (name, shared_habit, shared_request) = (
            self.name().to_owned(),
            Arc::clone(&habit),
            Arc::clone(&request),
        );
        let poller = Poller::spawn(move |stop| {
            while stop.wait_for(listeners.iter().map(AsFd::as_fd)).is_some() {
                let habit = *shared_habit.lock().expect("not poisoned");
                if habit == Habit::Stopped {
                    thread::sleep(Duration::from_millis(50));
                    continue;
                }
                for (stream, peer) in listeners
                    .iter()
                    .filter_map(|listener| listener.accept().ok())
                {
                    let (greeting, request) =
                        (format!("{name} {peer}\n"), Arc::clone(&shared_request));
                    // A failure is left for the client to notice.
                    thread::spawn(move || converse(stream, habit, &greeting, &request));
                }
            }
        });
        HabitServer {
            habit,
            request,
            _poller: poller,
        }
    }
}

impl HabitServer {
    pub fn set(&self, habit: Habit) {
        *self.habit.lock().expect("not poisoned") = habit;
    }

    pub fn last_request(&self) -> String {
        self.request.lock().expect("not poisoned").clone()
    }
}

fn converse(
    mut stream: TcpStream,
    habit: Habit,
    greeting: &str,
    request: &Mutex<String>,
) -> io::Result<()> {
    stream.set_read_timeout(Some(LONGEST_CONNECTION))?;
    match habit {
        Habit::Resets => return SockRef::from(&stream).set_linger(Some(Duration::ZERO)),
        Habit::SpeaksFirst => stream.write_all(greeting.as_bytes())?,
        _ => {}
    }
    let mut buffer = [0; 1024];
    let length = stream.read(&mut buffer)?;
    *request.lock().expect("not poisoned") =
        String::from_utf8_lossy(&buffer[..length]).into_owned();
    match habit {
        Habit::Answers(least, most) if length > 0 => {
            thread::sleep(Duration::from_millis(fastrand::u64(least..=most)));
            stream.write_all(greeting.as_bytes())?;
        }
        Habit::Http(status) => {
            let response =
                format!("HTTP/1.1 {status} \r\nLocation: /elsewhere\r\nContent-Length: 0\r\n\r\n");
            stream.write_all(response.as_bytes())?;
        }
        _ => {}
    }
    io::copy(&mut stream, &mut io::sink()).map(drop)
}
