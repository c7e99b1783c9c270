use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Description;
use super::pool::Pool;
#[path = "../../../tests/support/stored.rs"]
mod stored;
use stored::assert_nothing_is_lost;

fn through<T: Serialize + DeserializeOwned>(stored: &[u8]) -> Vec<u8> {
    serde_json::to_vec(&serde_json::from_slice::<T>(stored).unwrap()).unwrap()
}

#[test]
fn nothing_in_a_stored_sandbox_or_pool_is_lost_in_reading_it() {
    assert_nothing_is_lost("**/sandbox.json", through::<Description>);
    assert_nothing_is_lost("**/pool.json", through::<Pool>);
}
