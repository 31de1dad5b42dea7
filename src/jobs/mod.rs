//! Work that no client asks for.

mod filters;
mod sweep;

pub use filters::keep_filters_built;
pub use sweep::{sweep_plain_keys, sweep_tier};
