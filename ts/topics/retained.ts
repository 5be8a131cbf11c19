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

  /** The body must not be staged. The copy has memory of its own. In staged or pooled memory, it would pin all that lies around it. */
  keep(topic: Topic, body: Body): void {
    const data = gather(
      body.parts.filter(({ length }) => length > 0),
      Buffer.allocUnsafeSlow(body.length),
    )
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

  /** Oldest first, and each once. */
  matching(filters: readonly TopicFilter[]): RetainedMessage[] {
    if (this.#byTopic.size === 0) return []
    if (filters.every((filter) => typeof filter !== 'object')) {
      const messages = [...new Set(filters)].flatMap((topic) => this.#byTopic.get(topic) ?? [])
      return messages.sort((first, second) => first.order - second.order)
    }
    const routes = new Routes<true>()
    routes.add(true, filters)
    return [...this.all()].filter(({ topic }) => routes.matching(topic).length > 0)
  }
}
