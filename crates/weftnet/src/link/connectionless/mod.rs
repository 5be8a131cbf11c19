//! Links over libfabric's connectionless endpoints (`FI_EP_RDM`): efa, cxi, and the rxm and rxd utility providers.
//!
//! Each link is an endpoint of its own. Only closing its endpoint stops a peer's write that is under way, and on a shared
//! one a frozen peer holds up the others. Endpoints open and close on workers, as either can take long.

mod link;
mod links;
mod opening;
mod providers;
mod sleep;

pub use links::EndpointQueue;
pub use opening::TOO_MANY_ENDPOINTS;
pub use providers::{
    ConnectionlessProvider, automatic_providers, connectionless_providers, find_automatic_providers, is_connectionless,
};
