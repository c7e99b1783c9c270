//! All that the jailed process is told.

use serde::{Deserialize, Serialize};

use crate::credential::Credential;
use files::image::orders::Orders;

#[derive(Serialize, Deserialize)]
pub struct Access {
    pub orders: Orders,
    /// For this registry, and for no other.
    pub credential: Credential,
    /// The certificates to trust, in DER.
    pub authorities: Vec<Vec<u8>>,
}
