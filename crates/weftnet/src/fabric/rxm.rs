//! What libfabric's rxm needs beyond its `fi_info`.

/// The longest message that it sends with no rendezvous. Its `fi_info` gives only the far smaller inject size.
pub(super) fn eager_limit() -> usize {
    std::env::var("FI_OFI_RXM_BUFFER_SIZE").ok().and_then(|size| size.parse().ok()).unwrap_or(16 << 10)
}
