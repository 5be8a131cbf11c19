// What a publisher keeps for a subscription that has no room and is not waited for: at most one message of each topic.

import type { Body } from '../channels/body'
import { Heap, type HeapItem } from '../common/heap'
import { Queue, type QueueEntry } from '../common/queue'
import type { Topic } from './types'
import { admits, costOfMessage, MOST_KEPT_BYTES, MOST_KEPT_TOPICS } from './wire'

/** Where a message stands among those that match a subscription. */
export interface Position {
  /** How many came before it. */
  readonly number: number
  /** How many of those were too large for the subscriber. */
  readonly tooLarge: number
}

export interface KeptMessage extends Position, HeapItem {
  readonly topic: Topic
  readonly body: Body
}

/** The totals of all of one subscriber's subscriptions, which are bounded together. */
export interface KeptTotals {
  bytes: number
  messages: number
  missedTopics: number
}

export class KeptMessages {
  readonly #totals: KeptTotals
  readonly #byTopic = new Map<Topic, QueueEntry<KeptMessage>>()
  /** Finding the first entry of a Map takes time for each that has been deleted before it. */
  readonly #oldestFirst = new Queue<KeptMessage>()
  /** The first is the message whose topic has gone without for the shortest time. */
  readonly #leastStarved = new Heap<KeptMessage>()
  #bytes = 0
  /** For each topic that has missed messages since its last one was sent, the number of the first that it missed. */
  readonly #missedSince = new Map<Topic, number>()
  #lastSent = -1

  constructor(totals: KeptTotals) {
    this.#totals = totals
  }

  get size(): number {
    return this.#byTopic.size
  }

  get oldest(): KeptMessage | undefined {
    return this.#oldestFirst.first?.value
  }

  /** For 'latest'. The message takes the place of its topic's last one. */
  keepNewest(topic: Topic, body: Body, position: Position): void {
    this.remove(topic)
    this.#add({ topic, body, ...position, order: 0, heapIndex: 0 })
  }

  /** For a retained message, which no starved topic may push out. */
  keepRetained(topic: Topic, body: Body, position: Position): void {
    this.#add({ topic, body, ...position, order: 1, heapIndex: 0 })
  }

  /**
   * For 'drop'. Room goes to whichever message comes first, so the last topics of each burst, and large messages among
   * small ones, would never get any. So once other topics have overtaken a topic, its next message is kept. Past
   * `mostBytes`, the topics that have gone without for longest are preferred.
   */
  keepIfStarved(topic: Topic, body: Body, position: Position, mostBytes: number): void {
    const since = this.#missedSince.get(topic)
    if (since === undefined) this.#noteMissed(topic, position.number)
    if (since === undefined || since > this.#lastSent || this.#byTopic.has(topic)) return
    const order = -since
    while (!admits(mostBytes, this.#bytes, costOfMessage(body.length))) {
      const other = this.#leastStarved.first as KeptMessage
      if (other.order > order) return
      this.remove(other.topic)
    }
    this.#add({ topic, body, ...position, order, heapIndex: 0 })
  }

  #noteMissed(topic: Topic, number: number): void {
    if (this.#totals.missedTopics >= MOST_KEPT_TOPICS) this.#forgetMissed()
    if (this.#totals.missedTopics >= MOST_KEPT_TOPICS) return
    this.#missedSince.set(topic, number)
    this.#totals.missedTopics++
  }

  #forgetMissed(): void {
    this.#totals.missedTopics -= this.#missedSince.size
    this.#missedSince.clear()
  }

  noteSent(topic: Topic, number: number): void {
    this.#lastSent = number
    if (this.#missedSince.size > 0) this.#totals.missedTopics -= Number(this.#missedSince.delete(topic))
  }

  #add(message: KeptMessage): void {
    const [cost, totals] = [costOfMessage(message.body.length), this.#totals]
    if (totals.messages >= MOST_KEPT_TOPICS || !admits(MOST_KEPT_BYTES, totals.bytes, cost)) return
    message.body.hold()
    this.#byTopic.set(message.topic, this.#oldestFirst.push(message))
    this.#leastStarved.push(message)
    this.#count(cost, 1)
  }

  remove(topic: Topic): void {
    const entry = this.#byTopic.get(topic)
    if (!entry) return
    const message = entry.value
    this.#oldestFirst.remove(entry)
    this.#byTopic.delete(topic)
    this.#leastStarved.remove(message)
    this.#count(-costOfMessage(message.body.length), -1)
    message.body.release()
  }

  #count(bytes: number, messages: number): void {
    this.#bytes += bytes
    this.#totals.bytes += bytes
    this.#totals.messages += messages
  }

  clear(): void {
    for (const topic of this.#byTopic.keys()) this.remove(topic)
    this.#forgetMissed()
  }
}
