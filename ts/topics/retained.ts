// The last retained message of each topic, which a publisher gives to every later subscription.
import type { Body } from '../channels/body'
import { gather } from '../common/buffers'
import { Routes } from './routes'
import type { Topic, TopicFilter } from './types'
import { costOfMessage, MOST_RETAINED_BYTES, MOST_RETAINED_TOPICS } from './wire'

export interface RetainedMessage {
  readonly topic: Topic
  /** It is never written, so any number of frames may use it. */
  readonly data: Uint8Array
  /** Where it stands among the publishes. */
  readonly order: number
}

export class RetainedMessages {
  readonly #byTopic = new Map<Topic, RetainedMessage>()
  #bytes = 0
  #nextOrder = 0

  /** Says why a message cannot take its topic's place, if it cannot. */
  whyNoRoomFor(topic: Topic, length: number): string | undefined {
    const earlier = this.#byTopic.get(topic)
    const bytes = this.#bytes + costOfMessage(length) - (earlier ? costOfMessage(earlier.data.length) : 0)
    if (bytes > MOST_RETAINED_BYTES)
      return `retained messages may have ${MOST_RETAINED_BYTES} bytes in all, not ${bytes}`
    const isFull = !earlier && this.#byTopic.size === MOST_RETAINED_TOPICS
    return isFull ? `${MOST_RETAINED_TOPICS} topics have a retained message` : undefined
  }

  /** A copy with memory of its own. In staged or pooled memory, it would pin all that lies around it. The body must not be staged. */
  static copyOf({ parts, length }: Body): Uint8Array {
    return gather(
      parts.filter((part) => part.length > 0),
      Buffer.allocUnsafeSlow(length),
    )
  }

  keep(topic: Topic, data: Uint8Array): void {
    this.forget(topic)
    this.#byTopic.set(topic, { topic, data, order: this.#nextOrder++ })
    this.#bytes += costOfMessage(data.length)
  }

  forget(topic: Topic): void {
    const earlier = this.#byTopic.get(topic)
    if (earlier) this.#bytes -= costOfMessage(earlier.data.length)
    this.#byTopic.delete(topic)
  }

  /** Oldest first. */
  all(): Iterable<RetainedMessage> {
    return this.#byTopic.values()
  }

  /** Oldest first, and each once. It reads the messages as it goes, so a subscription that is behind costs no memory for them. */
  matching(filters: readonly TopicFilter[]): Iterator<RetainedMessage, undefined> {
    if (this.#byTopic.size > 0 && filters.some((filter) => typeof filter === 'object'))
      return this.#scan(filters, this.#nextOrder)
    const messages = [...new Set(filters)].flatMap((topic) => this.#byTopic.get(topic as Topic) ?? [])
    return messages.sort((first, second) => first.order - second.order).values()
  }

  *#scan(filters: readonly TopicFilter[], beforeOrder: number): Generator<RetainedMessage, undefined> {
    const routes = new Routes<true>()
    routes.add(true, filters)
    for (const message of this.all()) {
      if (message.order >= beforeOrder) return
      if (routes.matching(message.topic).length > 0) yield message
    }
  }
}
