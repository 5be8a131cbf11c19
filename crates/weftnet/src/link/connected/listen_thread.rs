//! A passive endpoint, read by a thread of its own so that callers cost the pollers nothing until they have asked.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::fabric::{Info, PassiveEndpoint, Request};
use crate::platform::{EventFd, Reactor, is_readable};
use crate::table::Id;
use crate::{Address, Error, Result};

/// How long a caller may take to send its request, and how many may be taking their time.
const SILENT_CALLER_TIMEOUT: Duration = Duration::from_secs(10);
const SILENT_CALLERS: usize = 1024;
/// How often those are looked at, as a request that is shorter than usual wakes nobody.
const SILENT_CALLER_CHECK: Duration = Duration::from_millis(100);
/// Out of descriptors, `accept` fails and the socket stays readable. This many wake-ups for nothing earn a pause.
const FRUITLESS_READS: u32 = 64;

pub enum Arrival {
    Request(Id, Request),
    /// Callers are left waiting. This comes once, until one has got through again.
    Shortage(Id, Error),
    /// The port is free again.
    Closed(Id),
}

pub struct ListenThread {
    pub address: SocketAddr,
    stop: Arc<EventFd>,
    thread: Option<JoinHandle<()>>,
}

impl ListenThread {
    pub fn open(
        info: &Info,
        request_size: usize,
        id: Id,
        arrivals: SyncSender<Arrival>,
        reactor: Arc<Reactor>,
    ) -> Result<Self> {
        let passive = PassiveEndpoint::listen(info, request_size)?;
        let (address, stop) = (passive.address, Arc::new(EventFd::new()?));
        let stopped = stop.clone();
        let run = move || {
            // While the queue is full this waits, and further callers wait in the kernel's backlog.
            let report = |arrival| {
                arrivals.send(arrival).ok();
                reactor.wake();
            };
            serve(&passive, &stopped, id, report);
            hang_up_on_everyone(&passive);
            drop(passive);
            report(Arrival::Closed(id));
        };
        let thread = thread::Builder::new().name("weftnet-listen".into()).spawn(run);
        Ok(Self { address, stop, thread: Some(thread.map_err(Error::no_thread)?) })
    }

    /// [`Arrival::Closed`] follows.
    pub fn stop(&self) {
        self.stop.signal();
    }
}

impl Drop for ListenThread {
    fn drop(&mut self) {
        self.stop();
        self.thread.take().map(JoinHandle::join);
    }
}

fn serve(passive: &Arc<PassiveEndpoint>, stop: &EventFd, id: Id, report: impl Fn(Arrival)) {
    let (mut fruitless, mut has_reported_shortage, mut may_sleep) = (0, false, false);
    while !is_readable([stop.as_fd()], Some(Duration::from_millis(if fruitless >= FRUITLESS_READS { 2 } else { 0 }))) {
        let needs_tending = passive.tend_callers(SILENT_CALLER_TIMEOUT, SILENT_CALLERS);
        if may_sleep {
            is_readable([passive.as_fd(), stop.as_fd()], needs_tending.then_some(SILENT_CALLER_CHECK));
            may_sleep = !is_readable([passive.as_fd()], Some(Duration::ZERO));
        } else if !has_events(passive) {
            // Asking may have accepted a caller, so they are tended once more before the sleep.
            (fruitless, may_sleep) = (0, true);
        } else if let Some(request) = passive.next_request() {
            (fruitless, has_reported_shortage) = (0, false);
            report(Arrival::Request(id, request));
        } else {
            fruitless = FRUITLESS_READS.min(fruitless + 1);
            if let Some(error) = passive.shortage().filter(|_| !has_reported_shortage) {
                has_reported_shortage = true;
                report(Arrival::Shortage(id, error.at(&Address::of_socket(passive.address, "tcp"))));
            }
        }
    }
}

fn has_events(passive: &PassiveEndpoint) -> bool {
    !passive.try_wait() || is_readable([passive.as_fd()], Some(Duration::ZERO))
}

/// libfabric would leak the sockets of unfinished handshakes, and their callers would wait for ever.
fn hang_up_on_everyone(passive: &Arc<PassiveEndpoint>) {
    // Each read may accept one more caller, so under a flood the last one can still slip through.
    for _ in 0..SILENT_CALLERS {
        passive.tend_callers(Duration::ZERO, 0);
        if has_events(passive) {
            passive.next_request();
            continue;
        }
        // Asking may have accepted a caller.
        let has_callers = passive.tend_callers(Duration::ZERO, 0);
        if !has_callers {
            break;
        }
    }
}
