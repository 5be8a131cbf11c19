//! A passive endpoint, read by a thread of its own because reading it can block.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::reactor::{Bell, Reactor, is_readable};
use crate::fabric::{Info, PassiveEndpoint, Request};
use crate::table::Id;
use crate::{Error, Result};

/// How long a caller may take to send its request, and how many may be taking their time.
const SILENT_CALLER_PATIENCE: Duration = Duration::from_secs(10);
const SILENT_CALLERS: usize = 1024;
/// Out of descriptors, `accept` fails and the socket stays readable. This many wake-ups for nothing earn a pause.
const FRUITLESS_READS: u32 = 64;

pub enum Arrival {
    Request(Id, Request),
    /// The port is free again.
    Closed(Id),
}

pub struct ListenThread {
    pub address: SocketAddr,
    stop: Arc<Bell>,
    thread: Option<JoinHandle<()>>,
}

impl ListenThread {
    pub fn open(info: &Info, id: Id, arrivals: SyncSender<Arrival>, reactor: Arc<Reactor>) -> Result<Self> {
        let passive = PassiveEndpoint::listen(info)?;
        let (address, stop) = (passive.address, Arc::new(Bell::new()?));
        let stopped = stop.clone();
        let run = move || {
            // While the queue is full this waits, and further callers wait in the kernel's backlog.
            let report = |arrival| {
                arrivals.send(arrival).ok();
                reactor.bell.ring();
            };
            serve(&passive, &stopped, |request| report(Arrival::Request(id, request)));
            hang_up_on_everyone(&passive);
            drop(passive);
            report(Arrival::Closed(id));
        };
        let thread = thread::Builder::new().name("weftnet-listen".into()).spawn(run);
        Ok(Self { address, stop, thread: Some(thread.map_err(Error::no_thread)?) })
    }

    /// [`Arrival::Closed`] follows.
    pub fn stop(&self) {
        self.stop.ring();
    }
}

impl Drop for ListenThread {
    fn drop(&mut self) {
        self.stop();
        self.thread.take().map(JoinHandle::join);
    }
}

fn serve(passive: &Arc<PassiveEndpoint>, stop: &Bell, report: impl Fn(Request)) {
    let mut fruitless = 0;
    while !is_readable([stop.as_fd()], Some(Duration::from_millis(if fruitless >= FRUITLESS_READS { 2 } else { 0 }))) {
        if let Some(request) = passive.next_request() {
            fruitless = 0;
            report(request);
            continue;
        }
        let may_sleep = passive.try_wait();
        let silent = passive.hang_up_on_silent(SILENT_CALLER_PATIENCE, SILENT_CALLERS);
        if !may_sleep || is_readable([passive.as_fd()], Some(Duration::ZERO)) {
            fruitless = FRUITLESS_READS.min(fruitless + 1);
        } else {
            fruitless = 0;
            is_readable([passive.as_fd(), stop.as_fd()], (silent > 0).then_some(Duration::from_secs(1)));
        }
    }
}

/// libfabric would leak the sockets of unfinished handshakes, and their callers would wait for ever.
fn hang_up_on_everyone(passive: &Arc<PassiveEndpoint>) {
    // Each read may accept one more caller, so under a flood the last one can still slip through.
    for _ in 0..SILENT_CALLERS {
        let waiting = passive.hang_up_on_silent(Duration::ZERO, 0);
        if passive.next_request().is_none() && waiting + passive.hang_up_on_silent(Duration::ZERO, 0) == 0 {
            break;
        }
    }
}
