//! What the stages share: the parsed packet, the working memory and the outcome of a stage.

pub mod header;
pub mod packet_context;
pub mod scratch;
