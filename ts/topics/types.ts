// The plain data of publishing and subscribing.
import type { Address } from '../common/types'

/** A name of up to 255 bytes, or any unsigned 64-bit id. */
export type Topic = string | bigint

/** `{ prefix: '' }` is every named topic. */
export type TopicFilter = Topic | { prefix: string }

/** Messages were missed. */
export interface Gap {
  /** 'too-large' is a message past the subscriber's `maxMessageSize`. */
  cause: 'slow' | 'disconnected' | 'too-large'
  /** Exactly how many. It is unknown for 'disconnected'. */
  count?: number
  /** Whose messages they were. */
  publisher: Address
}

/** A message of a subscription. */
export interface Publication {
  topic: Topic
  /** The reader's for good, and aligned as a connection's messages are. */
  data: Buffer
  publisher: Address
  /** It is there if messages were missed since the publisher's one before. It sums up the 'gap' events, and names the gravest cause. */
  gap?: Gap
}
