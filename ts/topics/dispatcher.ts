// Gives each publish to its subscriptions, and holds it while one that is waited for has no room.

import { Body, type Stager } from '../channels/body'
import { LARGE_FRAME_BYTES } from '../channels/wire'
import type { Clock } from '../common/clock'
import { errorAt, typeError, type WeftError } from '../common/errors'
import { Queue } from '../common/queue'
import type { Address } from '../common/types'
import type { Feed, RemoteSubscription, WaitingPublish } from './remote-subscription'
import { RetainedMessages } from './retained'
import { type Route, Routes } from './routes'
import type { Topic } from './types'

const MOST_WAITING = 2 ** 22

export class Dispatcher implements Feed {
  readonly routes = new Routes<RemoteSubscription>()
  readonly retained = new RetainedMessages()
  readonly clock: Clock
  readonly slowTimeoutMs: number
  readonly #address: Address
  readonly #stager: Stager
  /** Publishes on one topic keep their order. */
  readonly #waiting = new Map<Topic, Queue<WaitingPublish>>()
  #waitingCount = 0
  #nextOrder = 0

  constructor(address: Address, clock: Clock, slowTimeoutMs: number, stager: Stager) {
    this.#stager = stager
    this.#address = address
    this.clock = clock
    this.slowTimeoutMs = slowTimeoutMs
  }

  subscriberCount(topic: Topic): number {
    return this.routes.subscriptionsOf(this.routes.find(topic)).length
  }

  /** To all of the topic's subscriptions or, returning false, to none. */
  tryPublish(topic: Topic, body: Body, retains = false): boolean {
    const route = this.routes.find(topic)
    const refusal = retains ? this.#refusalToRetain(topic, body) : undefined
    if (refusal) throw refusal
    if (this.#waitingCount > 0 && this.#waiting.has(topic)) return false
    const blocker = this.#findBlocker(route, body.length, Infinity)
    if (!blocker) this.#deliver(route, body, retains)
    return !blocker
  }

  #refusalToRetain(topic: Topic, { length }: Body): WeftError | undefined {
    const why = this.retained.whyNoRoomFor(topic, length)
    return why === undefined ? undefined : errorAt(this.#address, 'ENOMEM', `${why}; \`forget\` some of them`)
  }

  /** A publish that was made before this call retains nothing, even if it still waits. */
  forget(topic: Topic): void {
    this.retained.forget(topic)
    for (const publish of this.#waiting.get(topic)?.values() ?? []) publish.retains = false
  }

  /** The hot path, which makes no `Body`. If it returns false it has done nothing, and `tryPublish` decides. */
  tryPublishSmall(topic: Topic, data: Uint8Array): boolean {
    const { length } = data
    if (this.#waitingCount > 0 || length >= LARGE_FRAME_BYTES) return false
    const route = this.routes.find(topic)
    const subscriptions = this.routes.subscriptionsOf(route)
    for (let index = 0; index < subscriptions.length; index++)
      if (!subscriptions[index].isClearFor(route, length)) return false
    for (let index = 0; index < subscriptions.length; index++) subscriptions[index].sendSmall(route, data)
    return true
  }

  /** For a publish that `tryPublish` has turned away. Returns the function that withdraws it. */
  wait(topic: Topic, body: Body, done: WaitingPublish['done'], retains = false): () => void {
    if (this.#waitingCount >= MOST_WAITING)
      throw errorAt(this.#address, 'ENOMEM', `${MOST_WAITING} publishes are waiting for room; await some of them`)
    // A lone large message is copied while its subscribers read the last. A crowd that waits would take too much memory.
    if (this.#waitingCount === 0 && body.isLarge && !retains) body.copyBorrowed()
    const publish: WaitingPublish = {
      topic,
      body,
      retains,
      done,
      order: this.#nextOrder++,
      heapIndex: 0,
      blocker: undefined,
    }
    const queue = this.#waiting.get(topic) ?? new Queue()
    const entry = queue.push(publish)
    this.#waiting.set(topic, queue)
    this.#waitingCount++
    if (queue.size === 1) block(publish, this.#findBlocker(this.routes.find(topic), body.length, publish.order))
    return () => {
      const { blocker } = publish
      if (!entry.isQueued) return
      queue.remove(entry)
      this.#handleGone(publish, queue)
      if (blocker) this.handleRoom(blocker)
    }
  }

  /** All that hold it up are told, so that their timeouts run side by side. */
  #findBlocker(route: Route<RemoteSubscription>, length: number, order: number): RemoteSubscription | undefined {
    let blocker: RemoteSubscription | undefined
    for (const subscription of this.routes.subscriptionsOf(route)) {
      if (!subscription.holdsUp(length, order)) continue
      subscription.handleHoldingUp(length)
      blocker ??= subscription
    }
    return blocker
  }

  /**
   * Lent memory goes only to subscriptions that are waited for, on other hosts. The others share one copy: they may keep a
   * message, or can read it where it is staged.
   */
  #deliver(route: Route<RemoteSubscription>, body: Body, retains: boolean): void {
    const { topic } = route
    const retained = retains ? RetainedMessages.copyOf(body) : undefined
    let copy: Body | undefined
    for (const subscription of this.routes.subscriptionsOf(route)) {
      if (body.lent.length === 0 || subscription.takesLent) {
        subscription.offer(route, body)
      } else {
        copy ??= Body.borrowing([...body.parts], this.#stager)
        subscription.offer(route, copy)
      }
    }
    copy?.release()
    // A subscription may have been owed the message that this one replaces.
    if (retained) this.retained.keep(topic, retained)
  }

  handleRoom(subscription: RemoteSubscription): void {
    for (let publish = subscription.blocked.first; publish; publish = subscription.blocked.first) {
      const { topic, body, order } = publish
      if (subscription.holdsUp(body.length, order)) {
        subscription.handleHoldingUp(body.length)
        return
      }
      const route = this.routes.find(topic)
      const blocker = this.#findBlocker(route, body.length, order)
      if (blocker) {
        block(publish, blocker)
        continue
      }
      const queue = this.#waiting.get(topic) as Queue<WaitingPublish>
      queue.shift()
      this.#handleGone(publish, queue)
      const error = this.#whyUndeliverable(publish)
      if (!error) this.#deliver(route, body, publish.retains)
      publish.done(error)
    }
    subscription.endHoldingUpIfRoom()
  }

  #whyUndeliverable({ topic, body, retains }: WaitingPublish): Error | undefined {
    if (!body.isIntact) return typeError('the data was detached or resized while its publish was waiting')
    return retains ? this.#refusalToRetain(topic, body) : undefined
  }

  /** The next publish of the topic takes its place, and is looked at in its turn. */
  #handleGone(publish: WaitingPublish, queue: Queue<WaitingPublish>): void {
    if (queue.first && publish.blocker) block(queue.first.value, publish.blocker)
    if (!queue.first) this.#waiting.delete(publish.topic)
    block(publish, undefined)
    this.#waitingCount--
  }
}

function block(publish: WaitingPublish, blocker: RemoteSubscription | undefined): void {
  publish.blocker?.blocked.remove(publish)
  publish.blocker = blocker
  blocker?.blocked.push(publish)
}
