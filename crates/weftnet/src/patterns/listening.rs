use std::sync::{Arc, Weak};

use tokio::task::JoinSet;

use super::background::{CLOSE_TIME, Signal};
use super::carrier::{Carrier, Opening};
use crate::channels::Open;
use crate::error::closed;
use crate::{Listener, Result, TlsOptions};

/// For the handle of a server or publisher, which must not keep the listener open.
pub fn renew_certificates(listener: &Weak<Listener>, tls: TlsOptions) -> Result<()> {
    listener.upgrade().ok_or_else(|| closed("the listener is closed"))?.set_secure_context(tls)
}

/// Runs `serve` on each caller until the signal. Then it takes no more, and waits for those that it has started.
pub async fn serve_callers<F: Future<Output = ()> + Send>(
    listener: Arc<Listener>,
    opening: impl Fn() -> Opening,
    closing: Signal,
    serve: impl FnOnce(Carrier, Open) -> F + Clone + Send + 'static,
) {
    let mut callers = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            biased;
            () = closing.wait() => break,
            Some(_) = callers.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        let Ok(connection) = accepted else { break };
        let (opening, closing, serve) = (opening(), closing.clone(), serve.clone());
        callers.spawn(async move {
            // A caller that has this end's OPEN may be sending calls already, so it gets time even after the signal.
            let give_up = async {
                closing.wait().await;
                tokio::time::sleep(CLOSE_TIME).await;
            };
            let opened = tokio::select! {
                opened = opening.open(connection) => opened,
                () = give_up => return,
            };
            match opened {
                Ok((carrier, open)) => serve(carrier, open).await,
                Err(error) => tracing::debug!(%error, "a caller did not open"),
            }
        });
    }
    listener.drain();
    while listener.accept().await.is_ok() {}
    callers.join_all().await;
}
