//! Keeps peers connected: dials each, and dials again with backoff whenever that fails or its connection is over.

use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::background::{Background, CLOSE_TIME, Signal, current_runtime};
use super::carrier::{Carrier, Opening, Session};
use crate::channels::{FrameLimit, Open, Outbox};
use crate::control::{Backoff, DIAL_TIMEOUT, timeout_while_running};
use crate::error::{check_range, closed};
use crate::protocol::Pattern;
use crate::{Address, ConnectOptions, Error, Manager, Result};

/// The end of a pattern that dials.
pub trait Dialler: Send + Sync + 'static {
    type Session: Session;
    const PATTERN: Pattern;
    const FRAME_LIMIT: FrameLimit;

    /// The session raises `retired` when its peer is to be dialled again.
    fn add_session(
        self: &Arc<Self>,
        peer: &Address,
        outbox: Outbox,
        open: Open,
        retired: Signal,
    ) -> Result<Self::Session>;
    fn handle_dial_error(&self, error: &Error);
    /// Raised when nobody is to be dialled any more.
    fn stopped(&self) -> &Signal;
    /// Keeps its timers, and is ready when `closing` has been raised and the connections may close.
    fn run(&self, closing: Signal) -> impl Future<Output = ()> + Send;
    /// Has each session close after what waits to be sent.
    fn finish_sessions(&self);
    /// Nothing more will happen: it has closed, or its runtime has stopped.
    fn handle_tasks_ended(&self);
}

struct Peer<D> {
    dialler: Arc<D>,
    manager: Manager,
    addresses: Vec<Address>,
    options: ConnectOptions,
    opening: Opening,
}

/// Returns once one peer is connected, and fails once the first dial of each has.
pub async fn connect<D: Dialler>(
    dialler: Arc<D>,
    manager: &Manager,
    peers: Vec<Vec<Address>>,
    mut options: ConnectOptions,
) -> Result<Background> {
    check_range("the number of servers", peers.len(), 1, 1 << 16)?;
    let opening = Opening::new(&mut options.connection, D::PATTERN, D::FRAME_LIMIT)?;
    let (report, mut reports) = mpsc::channel(peers.len());
    let (mut unanswered, manager) = (peers.len(), manager.clone());
    let background = Background::spawn(current_runtime()?, CLOSE_TIME, |closing| async move {
        scopeguard::defer!(dialler.handle_tasks_ended(););
        let mut tasks = JoinSet::new();
        for addresses in peers {
            let (dialler, manager, options, opening) =
                (dialler.clone(), manager.clone(), options.clone(), opening.clone());
            tasks.spawn(Peer { dialler, manager, addresses, options, opening }.run(report.clone()));
        }
        let close_with_manager = async {
            manager.closing().await;
            closing.raise();
            std::future::pending().await
        };
        tokio::select! {
            () = dialler.run(closing.clone()) => {}
            () = close_with_manager => {}
        }
        dialler.stopped().raise();
        tasks.join_all().await;
    });
    loop {
        let first_dial: Result<()> = reports.recv().await.unwrap_or(Err(closed("the runtime has stopped")));
        match first_dial {
            Ok(()) => return Ok(background),
            Err(error) if unanswered == 1 => return Err(error),
            Err(_) => unanswered -= 1,
        }
    }
}

impl<D: Dialler> Peer<D> {
    async fn run(mut self, report: mpsc::Sender<Result<()>>) {
        let (mut carriers, stopped) = (JoinSet::new(), self.dialler.stopped().clone());
        tokio::select! {
            biased;
            () = stopped.wait() => {}
            () = self.keep_connected(&mut carriers, report) => {}
        }
        self.dialler.finish_sessions();
        carriers.join_all().await;
    }

    /// It reports the first failure and every success, for as long as anyone listens.
    async fn keep_connected(&mut self, carriers: &mut JoinSet<()>, report: mpsc::Sender<Result<()>>) {
        let (mut backoff, mut warned_of) = (Backoff::default(), None);
        for attempt in 0u64.. {
            let retired = Signal::default();
            match self.dial(&retired).await {
                Ok((carrier, session)) => {
                    while carriers.try_join_next().is_some() {}
                    carriers.spawn(carrier.run(session));
                    report.send(Ok(())).await.ok();
                    (backoff, warned_of) = (Backoff::default(), None);
                    retired.wait().await;
                }
                Err(error) => {
                    self.dialler.handle_dial_error(&error);
                    // Nobody awaits a redial, and a refusal such as that of another version lasts until a person acts.
                    if error.is_refusal() && warned_of.replace(error.kind()) != Some(error.kind()) {
                        tracing::warn!(%error, "a peer refuses to be dialled");
                    }
                    if attempt == 0 {
                        report.send(Err(error)).await.ok();
                    }
                }
            }
            // The caller's `retry` and timeout are for the first dial alone.
            self.options = self.options.clone().retry(false).timeout(DIAL_TIMEOUT);
            sleep(backoff.next_wait()).await;
        }
    }

    async fn dial(&self, retired: &Signal) -> Result<(Carrier, D::Session)> {
        let connection = self.manager.connect(&self.addresses[..], self.options.clone()).await?;
        let (peer, schedule) = (connection.remote_address().clone(), self.options.schedule());
        // The peer's library answers a dial even while its user is stuck.
        let opened = timeout_while_running(schedule.timeout, self.opening.open(connection)).await;
        let (carrier, open) = opened.unwrap_or(Err(schedule.deadline_error(None))).map_err(|error| error.at(&peer))?;
        let session = self.dialler.add_session(&peer, Outbox::new(carrier.link.clone()), open, retired.clone());
        session.inspect_err(|_| carrier.link.connection.destroy()).map(|session| (carrier, session))
    }
}
