//! A thread that waits on descriptors until it is told to stop.

use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::thread::{self, JoinHandle};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// Dropping it stops the thread and waits for it.
pub(crate) struct Poller {
    stop: PipeWriter,
    thread: Option<JoinHandle<()>>,
}

pub(crate) struct Stop(PipeReader);

impl Poller {
    pub(crate) fn spawn(work: impl FnOnce(Stop) + Send + 'static) -> Self {
        let (reader, stop) = io::pipe().expect("make a pipe");
        Self {
            stop,
            thread: Some(thread::spawn(|| work(Stop(reader)))),
        }
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        // Either fails only if the thread has panicked, which it has reported itself.
        let _ = self.stop.write_all(&[0]);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Stop {
    /// Blocks until some of `files` are readable and says which; `None` once it is time to stop.
    pub(crate) fn wait_for<'a>(
        &'a self,
        files: impl IntoIterator<Item = BorrowedFd<'a>>,
    ) -> Option<Vec<bool>> {
        let files = files.into_iter().chain([self.0.as_fd()]);
        let mut files: Vec<_> = files
            .map(|file| PollFd::new(file, PollFlags::POLLIN))
            .collect();
        while poll(&mut files, PollTimeout::NONE) == Err(Errno::EINTR) {}
        let mut ready: Vec<_> = files.iter().map(|file| file.any() == Some(true)).collect();
        (!ready.pop()?).then_some(ready)
    }
}
