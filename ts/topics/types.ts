// The plain data of publishing and subscribing.

/** A name of up to 255 bytes, or any unsigned 64-bit id. */
export type Topic = string | bigint

/** `{ prefix: '' }` is every named topic. */
export type TopicFilter = Topic | { prefix: string }

/** Messages were missed. `count` is exact for 'slow', and unknown for 'disconnected'. */
export interface Gap {
  cause: 'slow' | 'disconnected'
  count?: number
}

/** A message of a subscription. */
export interface Publication {
  topic: Topic
  /** The reader's for good, and aligned as a connection's messages are. */
  data: Buffer
  /** It is there if messages were missed since the one before. */
  gap?: Gap
}
