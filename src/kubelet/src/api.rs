//! The fields of the kubelet's device plugin API, `v1beta1`, that the plugin uses. A test holds them against
//! the description that is compiled into a real kubelet.

use prost::Message;
use std::collections::BTreeMap;

pub const VERSION: &str = "v1beta1";

#[derive(Clone, PartialEq, Message)]
pub struct Options {
    #[prost(bool, tag = "2")]
    pub has_preferred_allocation: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct RegisterRequest {
    #[prost(string, tag = "1")]
    pub version: String,
    #[prost(string, tag = "2")]
    pub endpoint: String,
    #[prost(string, tag = "3")]
    pub resource_name: String,
    #[prost(message, optional, tag = "4")]
    pub options: Option<Options>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Device {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub health: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Devices {
    #[prost(message, repeated, tag = "1")]
    pub devices: Vec<Device>,
}

/// What one container may be given.
#[derive(Clone, PartialEq, Message)]
pub struct Wish {
    #[prost(string, repeated, tag = "1")]
    pub available: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub required: Vec<String>,
    #[prost(int32, tag = "3")]
    pub count: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Wishes {
    #[prost(message, repeated, tag = "1")]
    pub containers: Vec<Wish>,
}

/// The devices of one container.
#[derive(Clone, PartialEq, Message)]
pub struct Ids {
    #[prost(string, repeated, tag = "1")]
    pub ids: Vec<String>,
}

/// The answer to `GetPreferredAllocation`, and the request of `Allocate`.
#[derive(Clone, PartialEq, Message)]
pub struct IdLists {
    #[prost(message, repeated, tag = "1")]
    pub containers: Vec<Ids>,
}

#[derive(Clone, PartialEq, Message)]
pub struct CdiDevice {
    #[prost(string, tag = "1")]
    pub name: String,
}

/// What the runtime adds to one container.
#[derive(Clone, PartialEq, Message)]
pub struct Grant {
    #[prost(btree_map = "string, string", tag = "1")]
    pub variables: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "5")]
    pub cdi_devices: Vec<CdiDevice>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Grants {
    #[prost(message, repeated, tag = "1")]
    pub containers: Vec<Grant>,
}
